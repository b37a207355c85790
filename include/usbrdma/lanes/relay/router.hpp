#pragma once

// One rank's part in relaying: it reports on its links, opens circuits for its own channels,
// forwards those of others, and decides when a rank without a working link is lost.

#include <algorithm>
#include <deque>
#include <map>
#include <string_view>
#include <vector>

#include <usbrdma/lanes/relay/circuit_end.hpp>
#include <usbrdma/lanes/relay/link_watch.hpp>
#include <usbrdma/lanes/relay/transit.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::relay {

/// A plain state machine, as the engine is. Its host calls `pump` when woken and at `next_pump`.
class router : immovable {
 public:
  /// The time for a rank's last packets and its neighbours' notices to overtake the news that it
  /// has gone.
  static constexpr duration departure_grace = std::chrono::milliseconds(250);

  /// The host keeps `now` current.
  router(router_host& host, const time_point& now, cost_table costs, rank_id self)
      : host_(&host),
        now_(&now),
        self_(self),
        links_(std::move(costs), self),
        hops_(host, links_.size()),
        transit_(hops_, now) {
    for (rank_id rank = 0; rank < links_.size(); ++rank) peers_.emplace_back(hops_, self, rank);
  }

  /// Call it once the host has a channel to every other rank.
  void start() {
    peer_timeout_ = host_->channel_to(self_ == 0 ? 1 : 0)->peer_timeout();
    survey();
    for (rank_id rank = 0; rank < links_.size(); ++rank) {
      if (links_.linked(self_, rank)) hops_.listen(rank);
    }
  }

  const link_map& links() const noexcept { return links_; }
  const circuit_end& circuit_to(rank_id rank) const noexcept { return peers_[rank].circuit; }
  std::size_t cell_count() const noexcept { return hops_.cell_count(); }

  /// Whether a circuit passes through this rank, or one that did may be opened again.
  bool relays_for_others() const noexcept {
    return !transit_.empty() || std::ranges::any_of(transit_.closed(), [this](const auto& entry) {
      const auto [opener, target] = entry.first;
      return *now_ - entry.second < peer_timeout_ && is_member(opener) && is_member(target) &&
             links_.state(opener, target) != link_state::up;
    });
  }

  /// Whether ranks that are known to live lead to `rank`.
  bool reaches(rank_id rank) const noexcept { return reachable_[rank]; }

  /// Whether the channel to `rank` has a link, or either end has asked for a circuit.
  bool is_in_use(rank_id rank) const noexcept {
    return peers_[rank].is_wanted || links_.linked(self_, rank);
  }

  /// Keeps a circuit to `rank`, which has no link to this one, from now on.
  void connect(rank_id rank) noexcept {
    if (!std::exchange(peers_[rank].is_wanted, true)) on_change(rank);
  }

  /// Call it before each tick of the channel to `rank`, and when a session of it comes or goes or
  /// it ends. It calls no engine.
  void on_change(rank_id rank) noexcept {
    peers_[rank].next_review = time_point::min();
    next_pump_ = time_point::min();
    host_->wake();
  }

  /// Brings the report on the link to `rank` up to date. The host calls it before it destroys that
  /// channel. It changes no engine.
  void review_link(rank_id rank) {
    if (links_.reported(self_, rank) > link_state::down) return;
    const engine* channel = host_->channel_to(rank);
    if (channel != nullptr) peers_[rank].watch.check(*channel, *now_);
    link_state state = channel != nullptr ? state_of(*channel) : link_state::lost;
    // A rank that has left ends channels as closed, which says nothing of the far rank.
    if (state == link_state::closed && links_.has_left(self_)) state = link_state::lost;
    if (!links_.set_own(rank, state)) return;
    if (state != link_state::up) transit_.close_over(rank);
    on_news_from(self_, self_);
  }

  /// Tells all ranks that this one has closed the group. They must have all its messages.
  void leave() {
    links_.leave();
    on_news_from(self_, self_);
  }

  time_point next_pump() const noexcept { return next_pump_; }

  void pump() noexcept {
    hops_.receive([this](rank_id from, const_bytes content) { on_cell(from, content); });
    if (*now_ >= next_pump_) review_due();
    if (owes_cells_) send_owed_cells();
    hops_.transmit();
  }

 private:
  static constexpr duration shortest_pause = std::chrono::milliseconds(10);
  static constexpr duration longest_pause = std::chrono::seconds(1);
  /// A circuit stays as the spare until the link has worked for this long.
  static constexpr duration spare_time = std::chrono::seconds(1);

  struct peer {
    peer(hop_set& hops, rank_id self, rank_id far) : circuit(hops, self, far) {}

    circuit_end circuit;
    link_watch watch;
    bool is_wanted = false;
    time_point next_review = never;
    time_point next_attempt;
    duration pause{};
    time_point last_needed;
    time_point gone_since = never;
    std::vector<rank_id> owed_reports;  // The ranks whose latest report it has yet to be sent.
    std::map<circuit_ends, cell_header> owed_refusals;
  };

  engine* live_channel(rank_id rank) const noexcept {
    engine* channel = host_->channel_to(rank);
    return channel != nullptr && channel->status() != engine::state::ended ? channel : nullptr;
  }

  /// A rank that has dropped one link may be slow to say so, and its other links show that it
  /// lives.
  bool has_exited(rank_id rank) const noexcept {
    return !reachable_[rank] && links_.was_seen_to_exit(rank);
  }

  /// Whether `rank` has neither closed the group nor been lost.
  bool is_member(rank_id rank) const noexcept {
    return recoverable_[rank] && !links_.has_left(rank) && !has_exited(rank);
  }

  void survey() {
    reachable_ = links_.reachable(link_state::away);
    recoverable_ = links_.reachable(link_state::down);
  }

  void on_cell(rank_id from, const_bytes payload) {
    const auto header = take<cell_header>(payload, "header of a cell");
    const circuit_id& id = header.circuit;
    if (header.kind == cell_kind::report) {
      if (links_.take(header, payload)) on_news_from(id.opener, from);
      return;
    }
    expect(header.kind >= cell_kind::open && header.kind <= cell_kind::close, "kind of a cell");
    expect(id.opener < links_.size() && id.target < links_.size(), "ends of a circuit");
    if (header.kind == cell_kind::open) {
      if (!on_open(header, links_.read_path(id, payload), from)) refuse(id, from);
      return;
    }
    if (id.opener != self_ && id.target != self_)
      return transit_.forward(header, !payload.empty(), from);
    const rank_id far = id.opener == self_ ? id.target : id.opener;
    if (engine* channel = live_channel(far))
      peers_[far].circuit.on_cell(*channel, header, payload, from);
    if (header.kind != cell_kind::data) on_change(far);
  }

  bool on_open(const cell_header& header, const path& way, rank_id from) {
    const auto here = std::ranges::find(way, self_);
    expect(here != way.end() && here != way.begin() && here[-1] == from, "path of a circuit");
    if (links_.reported(self_, from) != link_state::up || hops_.is_congested(from)) return false;
    if (self_ != way.back()) {
      return links_.reported(self_, here[1]) == link_state::up && !hops_.is_congested(here[1]) &&
             transit_.open(header, from, here[1]);
    }
    engine* channel = live_channel(way.front());
    if (channel == nullptr) return false;
    peers_[way.front()].is_wanted = !links_.linked(self_, way.front());
    on_change(way.front());
    return peers_[way.front()].circuit.accept(*channel, header.circuit, way);
  }

  /// An opener waits only for its latest circuit, so the refusals that wait for room are few.
  void refuse(const circuit_id& id, rank_id from) {
    const bool has_ended = id.target == self_ && live_channel(id.opener) == nullptr;
    peers_[from].owed_refusals[ends_of(id)] = {cell_kind::close, has_ended ? channel_ended : 0, id};
    owes_cells_ = true;
  }

  /// Passes on the new report of `origin`, but not to those that have it from `origin` itself.
  void on_news_from(rank_id origin, rank_id sender) {
    survey();
    for (rank_id rank = 0; rank < links_.size(); ++rank) {
      if (rank == self_) continue;
      on_change(rank);
      if (rank == origin || rank == sender || links_.reported(self_, rank) > link_state::down)
        continue;
      // A rank that leaves may be gone before it notices that a link has fallen silent.
      const bool is_last_chance = links_.has_left(origin) && !links_.has_left(rank);
      if (origin != self_ && links_.state(origin, rank) == link_state::up && !is_last_chance)
        continue;
      std::vector<rank_id>& owed = peers_[rank].owed_reports;
      if (std::ranges::count(owed, origin) == 0) owed.push_back(origin);
      owes_cells_ = true;
    }
  }

  void send_owed_cells() {
    owes_cells_ = false;
    for (rank_id rank = 0; rank < links_.size(); ++rank) {
      std::vector<rank_id>& owed = peers_[rank].owed_reports;
      for (; !owed.empty() && !hops_.is_congested(rank); owed.pop_back())
        hops_.send(rank, links_.header_for(owed.back()), links_.payload_for(owed.back()));
      std::map<circuit_ends, cell_header>& refusals = peers_[rank].owed_refusals;
      for (; !refusals.empty() && !hops_.is_congested(rank); refusals.erase(refusals.begin()))
        hops_.send(rank, refusals.begin()->second);
      owes_cells_ |= !owed.empty() || !refusals.empty();
    }
  }

  void review_due() {
    next_pump_ = never;
    for (rank_id rank = 0; rank < links_.size(); ++rank) {
      peer& far = peers_[rank];
      if (far.next_review <= *now_) {
        far.next_review = never;
        review(rank);
      }
      next_pump_ = std::min(next_pump_, far.next_review);
    }
  }

  /// Whether `when` has come. If not, `far` is reviewed again then.
  bool has_come(peer& far, time_point when) noexcept {
    if (*now_ < when) far.next_review = std::min(far.next_review, when);
    return *now_ >= when;
  }

  void review(rank_id rank) {
    review_link(rank);
    engine* channel = live_channel(rank);
    if (channel == nullptr) return peers_[rank].circuit.abandon();
    vouch_for(rank, *channel);
    review_circuit(rank, *channel);
    review_departure(rank, *channel);
  }

  /// A channel without a link lasts as long as the links that lead to its peer, which have timeouts
  /// of their own. One with a link must time out itself when no other path is known to work.
  void vouch_for(rank_id rank, engine& channel) const noexcept {
    if (!links_.linked(self_, rank)) {
      if (recoverable_[rank]) channel.vouch_for_peer(*now_);
    } else if (links_.reported(self_, rank) != link_state::up && reachable_[rank]) {
      channel.vouch_for_peer(*now_ - longest_silence(channel));
    }
  }

  void review_circuit(rank_id rank, engine& channel) {
    peer& far = peers_[rank];
    circuit_end& circuit = far.circuit;
    const bool is_direct = has_direct_lane(channel);
    const bool is_needed = is_in_use(rank) && (!is_direct || far.watch.is_suspect());
    if (is_needed) far.last_needed = *now_;
    if (circuit.exists() && !links_.is_up(circuit.way()))
      circuit.close(channel, "a link on its path is down");
    if (circuit.exists() && circuit.was_opened_here() && !is_needed &&
        has_come(far, far.last_needed + spare_time))
      circuit.close(channel, "the link works again");
    if (circuit.is_open()) channel.carry(circuit.session(), !is_direct);
    if (circuit.exists() || !is_needed || circuit.is_refused_for_good()) return;
    if (!has_come(far, far.next_attempt)) return;
    path way = links_.detour(rank, circuit.attempts(),
                             [this](rank_id first) { return peers_[first].watch.is_suspect(); });
    if (way.empty()) return;
    if (*now_ - far.next_attempt > longest_pause) far.pause = {};
    far.pause = std::clamp(2 * far.pause, shortest_pause, longest_pause);
    far.next_attempt = *now_ + far.pause;
    circuit.open(channel, std::move(way));
    if (!circuit.exists()) far.next_review = std::min(far.next_review, far.next_attempt);
  }

  /// Ends the channel to a rank that has gone, where the channel could not notice that itself.
  void review_departure(rank_id rank, engine& channel) {
    peer& far = peers_[rank];
    const bool is_direct = links_.reported(self_, rank) <= link_state::away;
    const bool has_closed = links_.has_left(rank);
    const bool has_ended = far.circuit.is_refused_for_good() || links_.has_ended_link(rank, self_);
    const bool is_lost = has_ended || has_exited(rank) || !recoverable_[rank];
    const bool is_gone = has_closed || (!is_direct && (is_lost || links_.has_left(self_)));
    far.gone_since = is_gone ? std::min(far.gone_since, *now_) : never;
    if (!is_gone || !has_come(far, far.gone_since + departure_grace)) return;
    if (is_direct) return channel.close_all_but(cell_space, engine::side::peer);
    if (!is_lost && links_.linked(self_, rank) && channel.status() == engine::state::open &&
        needs_links_back()) {
      // One end has closed the group, but the link still serves to relay when it returns.
      if (has_closed) channel.close_all_but(cell_space, engine::side::peer);
      far.next_review = std::min(far.next_review, *now_ + departure_grace);
      return;
    }
    if (has_closed || links_.has_left(self_)) return channel.end_as_closed("the group was closed");
    // The peer has closed the channel in order, and the engine is about to end it.
    if (channel.status() == engine::state::peer_closed) return;
    if (has_ended) return channel.give_up("it has dropped the channel, or given it up");
    if (has_exited(rank)) return channel.give_up("its process ended, or it dropped the group");
    if (!is_behind_closed_ranks())
      return channel.give_up(
          "it is lost to its neighbours, or the ranks that could relay to it are lost");
    // A close takes `errc::closed` to mean that the peer wants no more messages, and this one may.
    constexpr std::string_view cause = "the ranks that could relay to it have closed the group";
    if (!channel.is_acknowledged(channel.send_position())) return channel.give_up(cause);
    channel.end_as_closed(cause);
  }

  /// Whether this rank relays, or has a channel that waits for a path.
  bool needs_links_back() const noexcept {
    for (rank_id rank = 0; rank < links_.size() && !links_.has_left(self_); ++rank) {
      if (is_in_use(rank) && !reachable_[rank] && is_member(rank) && live_channel(rank) != nullptr)
        return true;
    }
    return relays_for_others();
  }

  /// Whether every link that leads out of this rank's part of the group was closed in order.
  bool is_behind_closed_ranks() const noexcept {
    for (rank_id near = 0; near < links_.size(); ++near) {
      for (rank_id far = 0; recoverable_[near] && far < links_.size(); ++far) {
        if (!recoverable_[far] && !links_.has_left(far) &&
            links_.state(near, far) < link_state::closed)
          return false;
      }
    }
    return true;
  }

  router_host* host_;
  const time_point* now_;
  rank_id self_;
  duration peer_timeout_{};
  link_map links_;
  hop_set hops_;
  transit_table transit_;
  std::deque<peer> peers_;
  std::vector<bool> reachable_;
  std::vector<bool> recoverable_;  // Reachable, or it would be if the links that are down came up.
  time_point next_pump_ = never;
  bool owes_cells_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::relay
