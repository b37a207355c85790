#pragma once

// Publishes one channel's status, from its ticks and its lane events.

#include <algorithm>
#include <chrono>
#include <optional>
#include <string>

#include <usbrdma/channel/detail/lane_table.hpp>
#include <usbrdma/channel/detail/status/table.hpp>
#include <usbrdma/protocol/engine.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// It sets no timer, and nothing that handles a message calls it.
class status_publisher : immovable {
 public:
  /// The names are as in `process_status::channel`. The engine ticks at least once in `heartbeat`.
  status_publisher(event_loop& loop, std::string_view id, std::string_view peer,
                   std::string_view address, duration heartbeat)
      : table_(&loop.service<status_table>()),
        now_(&loop.now()),
        peer_(peer),
        heartbeat_(heartbeat) {
    names_.put(id).put(peer).put(address);
  }

  ~status_publisher() { stop(); }

  /// Nothing is published before this, nor after `stop`.
  void start() {
    if (table_->is_on()) entry_ = table_->add_channel();
    last_sample_ = *now_;
  }

  void stop() noexcept {
    if (entry_) table_->remove_channel(*entry_);
    entry_.reset();
  }

  bool is_due() const noexcept { return entry_ && *now_ - last_sample_ >= shortest_period; }

  void add_event(std::string_view lane, lane_state state, std::string_view reason) {
    if (entry_) table_->add_event(peer_, lane, state, reason);
  }

  /// It neither allocates nor makes a system call.
  [[gnu::noinline]] void publish(const engine& protocol, lane_table& lanes,
                                 bool is_relayed) noexcept {
    if (is_due()) sample_rates(protocol.sessions(), lanes);
    if (!entry_ || !table_->find_slot(*entry_)) return;
    // A channel without lanes is silent while it is unused.
    const duration silence = lanes.all().empty() ? duration::zero() : protocol.peer_silence();
    record_writer& record = table_->begin_record();
    record.put(status_format::channel_figures{
        .number = entry_->number,
        .written = nanoseconds_in(now_->time_since_epoch()),
        .due = nanoseconds_in(now_->time_since_epoch() + shortest_period + heartbeat_),
        .peer_absence = nanoseconds_if_long(protocol.peer_absence(), heartbeat_),
        .peer_silence = nanoseconds_if_long(silence, silent_periods * heartbeat_),
        .is_relayed = is_relayed ? 1U : 0U});
    record.append(names_.data());
    put_lanes(record, protocol.sessions(), lanes);
    table_->publish_record(*entry_->slot);
  }

 private:
  static constexpr duration shortest_period = std::chrono::milliseconds(500);
  /// A peer that lives and can be reached is heard within so many heartbeat periods.
  static constexpr int silent_periods = 3;

  static std::uint64_t nanoseconds_in(std::chrono::nanoseconds time) noexcept {
    return static_cast<std::uint64_t>(time.count());
  }

  static std::uint64_t nanoseconds_if_long(duration time, duration least) noexcept {
    return time >= std::max(least, shortest_period) ? nanoseconds_in(time) : 0;
  }

  void sample_rates(const session_set& sessions, lane_table& lanes) noexcept {
    const double elapsed = to_seconds(*now_ - std::exchange(last_sample_, *now_));
    for (lane_record& lane : lanes.all()) {
      const lane_info totals = lane_table::measure(lane, sessions);
      lane.sending.sample(totals.bytes_sent, elapsed);
      lane.receiving.sample(totals.bytes_received, elapsed);
    }
  }

  /// The lanes that work go first, in case not all fit.
  static void put_lanes(record_writer& record, const session_set& sessions,
                        lane_table& lanes) noexcept {
    std::uint32_t omitted = 0;
    for (const bool proven : {true, false}) {
      for (const lane_record& lane : lanes.all()) {
        if (lane.is_listed() && lane.proven == proven && !put_lane(record, sessions, lane))
          ++omitted;
      }
    }
    record.put(std::uint8_t{0}).put(omitted);
  }

  static bool put_lane(record_writer& record, const session_set& sessions,
                       const lane_record& lane) noexcept {
    constexpr std::size_t fixed = 1 + sizeof(status_format::lane_figures) + 4 + 4;
    constexpr std::size_t end_of_lanes = 1 + 4;
    const std::size_t size = fixed + lane.info.name.size() + lane.info.peer_name.size();
    if (record.data().size() + size + end_of_lanes > status_slot::capacity) return false;
    const lane_info totals = lane_table::measure(lane, sessions);
    record.put(std::uint8_t{1});
    record.put(status_format::lane_figures{
        .kind = static_cast<std::uint32_t>(lane.info.kind),
        .state = static_cast<std::uint32_t>(lane.info.state),
        .bulk_rate = static_cast<std::uint64_t>(std::min(0x1p63, totals.rate)),
        .send_rate = lane.proven ? lane.sending.rate : 0,
        .receive_rate = lane.proven ? lane.receiving.rate : 0,
        .round_trip = nanoseconds_in(totals.round_trip),
        .bytes_sent = totals.bytes_sent,
        .bytes_received = totals.bytes_received,
        .recoveries = lane.info.recoveries});
    record.put(lane.info.name).put(lane.info.peer_name);
    return true;
  }

  status_table* table_;
  const time_point* now_;
  std::string peer_;
  record_writer names_;
  duration heartbeat_;
  std::optional<status_table::entry> entry_;
  time_point last_sample_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
