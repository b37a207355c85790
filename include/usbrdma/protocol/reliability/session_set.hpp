#pragma once

// The lane sessions of a channel: detecting that one has failed, and failing over.

#include <algorithm>
#include <memory>
#include <string_view>
#include <vector>

#include <usbrdma/protocol/reliability/lane_session.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The sessions of one channel: which are alive, and the exchange that retires a failed one.
///
/// A session that fails is fenced at this end. Its count of received packets is then sent on every
/// other session, present and future, until the peer confirms it. Receiving such a count fences the
/// session too. So nothing is replayed until the original can no longer land, and nothing arrives
/// twice.
class session_set : immovable {
 public:
  session_set(session_events& events, const time_point& now, const duration& absence)
      : events_(&events), now_(&now), absence_(&absence) {}

  /// In no particular order, the closed ones included.
  const std::vector<std::unique_ptr<lane_session>>& all() const noexcept { return sessions_; }

  lane_session* find(std::uint64_t id) const noexcept {
    for (const auto& each : sessions_) {
      if (each->id() == id) return each.get();
    }
    return nullptr;
  }

  std::ptrdiff_t count_taking_data() const noexcept {
    return std::ranges::count_if(sessions_, &lane_session::takes_data);
  }

  /// Reserves the id of a session whose handshake has begun. A `fenced` packet for that id cancels
  /// the reservation, so that `attach` fails.
  bool reserve(std::uint32_t id) {
    if (sessions_.size() + joining_.size() >= limits::sessions || find(id) != nullptr) return false;
    if (std::find(joining_.begin(), joining_.end(), id) != joining_.end()) return false;
    joining_.push_back(id);
    return true;
  }

  /// False if there was no such reservation.
  bool release(std::uint64_t id) noexcept { return std::erase(joining_, id) > 0; }

  /// Null if the peer has already reported this id as fenced.
  lane_session* attach(std::uint32_t id, std::unique_ptr<lane>& carrier) {
    if (!release(id)) return nullptr;
    for (const auto& each : sessions_) each->failover().report_again();
    sessions_.push_back(
        std::make_unique<lane_session>(id, std::move(carrier), *events_, *now_, *absence_));
    unproven_.push_back(id);
    sessions_.back()->ping();
    return sessions_.back().get();
  }

  void fail(lane_session& which, const lane_failure& why) noexcept {
    if (!which.is_open()) return;
    which.fence();
    ++closed_;
    events_->on_session_down(which, why);
    events_->wake();
  }

  void fail_all(std::string_view reason) noexcept {
    for (const auto& each : sessions_) fail(*each, {reason});
  }

  /// For when the peer is silent on every session. One whose far end has taken all that it was sent
  /// is not the cause, since the peer's process may be stopped. It gets a ping, for the next check.
  void fail_unreachable(std::string_view reason) {
    for (const auto& each : sessions_) {
      if (each->is_open() && each->carrier().reaches_far_end()) {
        each->ping();
      } else {
        fail(*each, {reason});
      }
    }
  }

  void fail_direct(std::string_view reason) noexcept {
    for (const auto& each : sessions_) {
      if (each->traits().max_direct > 0) fail(*each, {reason});
    }
  }

  /// Holds back all traffic until the writes that are on their way over `which` have landed, or no
  /// longer can. So they cannot overwrite what is sent from now on.
  void make_barrier(lane_session& which) noexcept {
    which.raise_barrier();
    has_barrier_ = true;
  }

  bool has_barrier() const noexcept { return has_barrier_; }
  bool any_open() const noexcept { return closed_ < sessions_.size(); }

  bool any_fencing() const noexcept {
    return closed_ > 0 && std::any_of(sessions_.begin(), sessions_.end(), [](const auto& each) {
             return each->status() == lane_session::state::fencing;
           });
  }

  void await_fences() noexcept {
    for (const auto& each : sessions_) each->await_fence();
  }

  void on_fenced_packet(lane_session& over, const packet_header& report) {
    lane_session* which = find(report.id);
    if (which == nullptr) {
      // Either the session never opened here, or its failover is finished and the peer has its
      // count already.
      release(report.id);
      if (report.has(packet_flag::wants_yours))
        over.queue(count_exchange::report(report.id, 0, true, false));
      return;
    }
    fail(*which, {"the peer gave it up"});
    const fifo<packet>& sent = which->window().packets();
    which->failover().on_report(report, sent.first(), sent.next());
  }

  /// Reports the sessions that have come up, and advances the failover of fenced ones. Sessions are
  /// destroyed here and in `drop_fenced` only.
  void advance() {
    if (!unproven_.empty()) announce_proven();
    if (closed_ > 0) advance_failovers();
    if (!std::exchange(has_barrier_, false)) return;
    for (const auto& each : sessions_) has_barrier_ |= each->update_barrier();
  }

  /// Destroys the fenced sessions of a channel that has ended, without telling the peer.
  void drop_fenced() noexcept {
    joining_.clear();
    closed_ -= std::erase_if(
        sessions_, [](const auto& each) { return each->status() == lane_session::state::fenced; });
  }

  /// Asks for the acknowledgements that the peer would otherwise delay.
  void prompt() {
    for (const auto& each : sessions_) {
      if (each->is_open() && each->window().awaits_lazily()) each->ping();
    }
  }

  /// The host can attach another session when these fall silent, so even a lone one is watched.
  void expect_standby() noexcept { has_standby_ = true; }

  bool any_waiting() const noexcept {
    return std::any_of(sessions_.begin(), sessions_.end(),
                       [this](const auto& each) { return is_watched(*each); });
  }

  /// Fails a session that stays silent for tick after tick in which the peer's engine answers on
  /// another. A pause of either process therefore counts against no session.
  void tick(duration heartbeat) {
    bool answered = false;
    bool any_silent = false;
    bool any_overdue = false;
    const lane_session* nearest = nullptr;  // Of those that are not silent.
    for (const auto& each : sessions_) {
      answered |= each->take_answered();
      if (!each->is_open()) continue;
      if (each->silence().was_silent(is_watched(*each), *now_)) {
        any_silent = true;
        any_overdue |= each->awaits_answer();
      } else if (nearest == nullptr ||
                 each->metrics().latency.value() < nearest->metrics().latency.value()) {
        nearest = each.get();
      }
    }
    for (const auto& each : sessions_) {
      if (!each->is_open()) continue;
      each->silence().end_tick(each->awaits_answer() && answered);
      // Most pauses begin with a delayed acknowledgement, and that is not worth pinging every lane.
      const bool is_asked =
          any_overdue || each->silence().is_silent() || (any_silent && each.get() == nearest);
      if (each->silence().ticks() * tick_period >= silence_limit(*each)) {
        fail(*each, {"it fell silent while another lane answered"});
      } else if (!each->awaits_answer() &&
                 (is_asked || *now_ - each->last_heard() >= heartbeat / 2)) {
        each->ping();
      }
    }
  }

 private:
  /// Whether its silence matters within a few ticks. A segment that has no answer yet is worth a
  /// ping only if there is another session to send it on.
  bool is_watched(const lane_session& which) const noexcept {
    const bool has_other = sessions_.size() > 1 || has_standby_;
    return which.is_open() && (has_other ? which.waits() : which.awaits_answer());
  }

  static duration silence_limit(const lane_session& which) noexcept {
    const lane_metrics& metrics = which.metrics();
    const double backlog =
        metrics.outbound.seconds_in_flight() + metrics.inbound.seconds_in_flight();
    const std::chrono::duration<double> allowance(std::min(backlog, 1.0));
    return which.traits().silence_limit + (4 * metrics.latency.value()) + saturate(allowance);
  }

  void announce_proven() {
    std::erase_if(unproven_, [this](std::uint32_t id) {
      lane_session* which = find(id);
      if (which != nullptr && which->status() == lane_session::state::unproven) return false;
      if (which != nullptr && which->is_open()) events_->on_session_up(*which);
      return true;
    });
  }

  void advance_failovers() {
    for (const auto& each : sessions_) {
      if (each->status() == lane_session::state::fenced) finish_failover(*each);
    }
    closed_ -=
        std::erase_if(sessions_, [](const auto& each) { return each->failover().is_finished(); });
  }

  void finish_failover(lane_session& dead) {
    if (const std::optional<std::uint64_t> count = dead.failover().settle())
      events_->on_session_settled(dead, *count);
    const auto report = dead.failover().take_report(dead.id(), dead.arrived());
    for (const auto& each : sessions_) {
      if (report && each->is_open()) each->queue(*report);
    }
  }

  session_events* events_;
  const time_point* now_;
  const duration* absence_;
  std::vector<std::unique_ptr<lane_session>> sessions_;
  std::vector<std::uint32_t> joining_;
  std::vector<std::uint32_t> unproven_;
  std::size_t closed_ = 0;
  bool has_barrier_ = false;
  bool has_standby_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
