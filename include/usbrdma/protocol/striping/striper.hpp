#pragma once

// The scheduler that spreads segments and fragments over the lanes, and replays them after a
// failure.

#include <array>
#include <numeric>

#include <usbrdma/core/detail/pool.hpp>
#include <usbrdma/protocol/reliability/stream.hpp>
#include <usbrdma/protocol/striping/placement.hpp>
#include <usbrdma/protocol/striping/prober.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Queues work on the sessions, first the stream's segments and then fragments of transfers. It
/// requeues what a failed session did not deliver.
class striper : immovable {
 public:
  striper(session_set& sessions, outgoing_stream& stream, const time_point& now)
      : sessions_(&sessions), stream_(&stream), now_(&now), prober_(sessions, now) {}

  /// The transfer must not be empty, and none of it may be in flight.
  void start(transfer& work) noexcept {
    ensure(work.in_flight == 0 && work.local.size() > 0,
           "a transfer starts afresh, with bytes to move");
    work.next = work.turn = 0;
    work.halted = work.denied = false;
    work.unsent = work.local.size();
    backlog_of(work) += work.unsent;
    queue_of(work).push_back(work);
  }

  /// Sends no more of a transfer. If it has fragments in flight, `on_drained` follows.
  void halt(transfer& work) noexcept {
    work.halted = true;
    backlog_of(work) -= std::exchange(work.unsent, 0);
    if (work.linked()) queue_of(work).erase(work);
    while (fragment* replay = work.replays.pop_front()) fragments_.recycle(*replay);
  }

  /// Frees a halted transfer's buffer without the peer's help. It is safe when no session is
  /// fencing.
  void abandon(transfer& work) {
    // Replies to a halted read are dropped, so only a device could still fill its buffer.
    if (work.is_read() && work.on_devices == 0) return;
    for (const auto& each : sessions_->all()) {
      for (const fragment& part : each->fragments()) {
        if (part.parent != &work) continue;
        if (part.on_device > 0) sessions_->fail(*each, {"a cancelled transfer was stuck in it"});
        if (work.what == transfer::kind::write) sessions_->make_barrier(*each);
      }
      each->detach(
          [&](const packet& sent) { return sent.part != nullptr && sent.part->parent == &work; });
    }
  }

  /// Keeps the lanes' queues short for a while, since bytes in a socket cannot be overtaken.
  void note_urgency() noexcept { urgent_until_ = *now_ + std::chrono::seconds(1); }

  /// The stream follows the peer's choice of lane.
  void note_segment_on(const lane_session& over) noexcept { preferred_ = over.id(); }

  /// Sends the stream's next segment ahead of the pump, if its lane is idle and has cheap sends.
  /// Only once between pumps, so that a burst is still batched. The clock may be stale here, so it
  /// sends nothing that would be timed.
  void try_send_inline() {
    if (std::exchange(tried_inline_, true) || sessions_->has_barrier() || !stream_->has_unsent())
      return;
    lane_session* over = sessions_->find(preferred_);
    if (over == nullptr || !over->traits().cheap_sends || !over->takes_data()) return;
    if (over->awaits_answer() || should_prompt(*over)) return;
    const packet_header segment = take_segment(false);
    over->send(segment, stream_->bytes_of(segment.id));
  }

  void pump() {
    tried_inline_ = false;
    if (sessions_->has_barrier()) return;
    if (stream_->has_unsent()) send_segments();
    for (const bool reads : {true, false}) {
      if (const std::uint64_t backlog = backlog_down_to(priority::bulk, reads); backlog > 0)
        send_fragments(reads, backlog);
    }
    prober_.pump();
  }

  void on_acknowledged(lane_session& over, const packet& sent) {
    if (sent.part == nullptr) return;
    on_arrived(over, *sent.part, sent.header.size);
  }

  void on_direct_complete(lane_session& over, fragment& part) {
    if (--part.on_device == 0) --part.parent->on_devices;
    advance(over, part);
  }

  void on_denied(lane_session& over, const packet_header& header) {
    const fifo<packet>& sent = over.window().packets();
    const bool known = header.id >= sent.first() && header.id < sent.next();
    expect(known && sent[header.id].header.kind == packet_kind::write, "number of a denied write");
    deny(*sent[header.id].part->parent);
  }

  /// Where a reply's bytes from `done` on belong: nowhere, once its read has been halted.
  static bytes destination(lane_session& over, const packet_header& reply, std::size_t done) {
    const auto [part, size] = over.answered_by(reply);
    if (part->parent->halted) return {};
    return part->parent->local.contiguous(part->offset + part->arrived + done, size - done);
  }

  void on_reply(lane_session& over, const packet_header& reply) {
    const auto [part, size] = over.answered_by(reply);
    if (reply.has(packet_flag::refused)) deny(*part->parent);
    on_arrived(over, *part, size);
  }

  /// The receiver must get each segment and chunk exactly once, so only those that did not arrive
  /// go again. A one-sided packet goes again unless it was answered: that does no harm, and a
  /// denial may have been lost.
  void on_session_settled(lane_session& dead, std::uint64_t count) {
    const fifo<packet>& sent = dead.window().packets();
    for (std::uint64_t number = sent.first(); number != sent.next(); ++number) {
      const bool arrived = number < count;
      const packet& entry = sent[number];
      if (entry.header.kind == packet_kind::segment) {
        arrived ? stream_->on_acknowledged(entry.header.id) : stream_->replay(entry.header.id);
      } else if (arrived && entry.part != nullptr && entry.header.kind != packet_kind::write) {
        entry.part->arrived += entry.header.size;
      }
    }
    list<fragment, fragment> stranded = dead.take_fragments();
    while (fragment* part = stranded.pop_front()) {
      transfer& work = *part->parent;
      if (part->on_device > 0) --work.on_devices;
      if (part->has_arrived() || work.halted) {
        fragments_.recycle(*part);
      } else {
        requeue(*part);
      }
      fragment_ended(work);
    }
  }

 private:
  /// A transfer gives way to the next of its priority after this much, so none waits behind a huge
  /// one.
  static constexpr std::uint64_t turn_bytes = std::uint64_t{4} << 20;
  /// An extent counts for at least this much of a turn, since a smaller one takes hardly less time.
  static constexpr std::uint64_t least_extent_cost = 1024;
  /// A smaller transfer waits for the end of the pump, to share a system call with others. The
  /// fragments of a larger one leave singly, so that their acknowledgements keep the window moving.
  static constexpr std::size_t batched_below = std::size_t{64} << 10;
  static constexpr std::size_t batched_segment = 1024;
  /// One fragment in this many goes to the lowest priority that waits, so that it is never starved.
  static constexpr unsigned lowest_priority_interval = 16;
  static constexpr double normal_slack = 3e-3;
  static constexpr double urgent_slack = 0.6e-3;

  struct fragment_shape {
    std::size_t size = 0;
    std::size_t extents = 0;
  };

  std::uint64_t& backlog_of(const transfer& work) noexcept {
    return backlogs_[work.is_read()][static_cast<std::size_t>(work.urgency)];
  }

  std::uint64_t backlog_down_to(priority lowest, bool reads) const noexcept {
    const auto& bytes = backlogs_[reads];
    return std::accumulate(bytes.begin(), bytes.begin() + static_cast<int>(lowest) + 1,
                           std::uint64_t{0});
  }

  list<transfer, transfer>& queue_of(const transfer& work) noexcept {
    return queues_[work.is_read()][static_cast<std::size_t>(work.urgency)];
  }

  void send_segments() {
    std::size_t sent = 0;
    while (stream_->has_unsent()) {
      const std::size_t size = stream_->bytes_of(stream_->peek()).size();
      lane_session* over = session_for_segment(*sessions_, size, preferred_, *now_);
      if (over == nullptr) return;
      preferred_ = over->id();
      over->expect_segment(size);
      queue_segment(*over);
      // Control frames share a system call with the long message or first fragment behind them.
      const bool more_follows = stream_->has_unsent() || (over->fragment_count() == 0 &&
                                                          next_transfer(queues_[0]) != nullptr);
      if (size >= batched_segment || !more_follows) over->transmit();
      sent += size;
    }
    prober_.on_traffic(false, sent);
  }

  bool should_prompt(const lane_session& over) const noexcept {
    return over.window().should_prompt() || stream_->is_crowded();
  }

  packet_header take_segment(bool prompt) noexcept {
    const std::uint64_t number = stream_->peek();
    stream_->mark_handed();
    return {.kind = packet_kind::segment,
            .flags = prompt ? packet_flag::prompt : std::uint8_t{0},
            .size = static_cast<std::uint32_t>(stream_->bytes_of(number).size()),
            .id = number,
            .offset = stream_->position_of(number)};
  }

  void queue_segment(lane_session& over) {
    const packet_header segment = take_segment(should_prompt(over));
    over.queue(segment, stream_->bytes_of(segment.id));
  }

  void send_fragments(bool reads, std::uint64_t backlog) {
    const double slack = *now_ < urgent_until_ ? urgent_slack : normal_slack;
    const lane_ranking ranking(*sessions_, reads, backlog);
    while (transfer* work = next_transfer(queues_[reads])) {
      const fragment* replay = work->replays.front();
      const std::uint64_t run = replay != nullptr ? replay->size : work->local.size() - work->next;
      const fragment_planner::backlog waiting{backlog_down_to(priority::bulk, reads),
                                              backlog_down_to(work->urgency, reads)};
      const fragment_planner::choice way =
          fragment_planner(*sessions_, ranking, *work, waiting, slack, *now_).choose(run);
      if (way.over == nullptr) break;
      ++fragments_sent_;
      send(cut(*work, shape_for(*work, way)), way);
    }
    prober_.on_traffic(reads, backlog);
  }

  transfer* next_transfer(const std::array<list<transfer, transfer>, 3>& queues) const noexcept {
    transfer* found = nullptr;
    for (const list<transfer, transfer>& queue : queues) {
      if (!queue.empty() && (found == nullptr || fragments_sent_ % lowest_priority_interval == 0))
        found = queue.front();
    }
    return found;
  }

  /// As much of the planned size as one fragment can carry. It ends where an extent does, unless
  /// the first is too long.
  static fragment_shape shape_for(const transfer& work, const fragment_planner::choice& way) {
    if (!work.local.is_list()) return {way.size, 1};
    lane_session& over = *way.over;
    const bool direct = way.local != nullptr;
    const std::size_t room = direct ? over.traits().direct_depth - over.on_device() : SIZE_MAX;
    // The buffers of a message can lie in different regions, and a fragment has one local key.
    const bool keys_may_differ = direct && work.local.enclosing().empty();
    extent_cursor cursor = work.local.from(work.front());
    fragment_shape shape{cursor.take(way.size).local.size(), 1};
    while (shape.size < way.size && shape.extents < std::min(room, fragment::max_extents)) {
      const bytes next = cursor.take(SIZE_MAX).local;
      if (next.size() > way.size - shape.size) break;
      if (keys_may_differ && over.carrier().registration_for(next, region_use::local) != way.local)
        break;
      shape.size += next.size();
      ++shape.extents;
    }
    return shape;
  }

  fragment& cut(transfer& work, fragment_shape shape) {
    const std::size_t size = shape.size;
    fragment& part = fragments_.make();
    part.parent = &work;
    part.size = size;
    part.extents = shape.extents;
    if (fragment* replay = work.replays.front()) {
      part.offset = std::exchange(replay->offset, replay->offset + size);
      replay->size -= size;
      if (replay->size == 0) fragments_.recycle(*work.replays.pop_front());
    } else {
      part.offset = std::exchange(work.next, work.next + size);
    }
    ++work.in_flight;
    work.unsent -= size;
    work.turn += std::max<std::uint64_t>(size, shape.extents * least_extent_cost);
    backlog_of(work) -= size;
    if (work.unsent == 0 || work.turn >= turn_bytes) {
      work.turn = 0;
      queue_of(work).erase(work);
      if (work.unsent > 0) queue_of(work).push_back(work);
    }
    return part;
  }

  static void send(fragment& part, const fragment_planner::choice& way) {
    const transfer& work = *part.parent;
    lane_session& over = *way.over;
    const bool direct = way.local != nullptr;
    over.begin_fragment(part);
    part.awaits_peer = !direct || work.what == transfer::kind::message;
    if (direct) {
      part.on_device = part.extents;
      ++part.parent->on_devices;
    }
    extent_cursor cursor = work.local.from(part.offset);
    for (std::size_t left = part.size; left > 0;) {
      const byte_extent next = cursor.take(left);
      left -= next.local.size();
      direct ? post(part, next, way) : queue(over, part, next, left == 0);
    }
    if (direct && part.awaits_peer) {
      over.queue({.kind = packet_kind::placed,
                  .flags = packet_flag::prompt,
                  .size = static_cast<std::uint32_t>(part.size),
                  .id = work.target,
                  .offset = part.offset},
                 {}, &part);
    }
    if (part.awaits_peer && !work.is_read() && (direct || work.local.size() >= batched_below))
      over.transmit();
  }

  static void post(fragment& part, const byte_extent& extent, const fragment_planner::choice& way) {
    const transfer& work = *part.parent;
    way.over->post(
        {.what = work.is_read() ? direct_transfer::way::read : direct_transfer::way::write,
         .local = extent.local,
         .local_key = way.local->local_key,
         .remote_key = way.remote_key,
         .remote_address = work.address + extent.remote,
         .cookie = &part});
  }

  /// Only the last packet of a fragment asks for an acknowledgement, which covers them all.
  static void queue(lane_session& over, fragment& part, const byte_extent& extent, bool is_last) {
    const transfer& work = *part.parent;
    packet_header header{.kind = packet_kind::write,
                         .flags = is_last ? packet_flag::prompt : std::uint8_t{0},
                         .size = static_cast<std::uint32_t>(extent.local.size()),
                         .id = work.target,
                         .offset = work.address + extent.remote};
    if (work.is_read()) {
      header.kind = packet_kind::read;
      return over.queue_read(header, part);
    }
    if (work.what == transfer::kind::message) {
      header.kind = packet_kind::chunk;
      header.offset = extent.offset;
    }
    over.queue(header, extent.local, &part);
  }

  void on_arrived(lane_session& over, fragment& part, std::size_t count) {
    part.arrived += count;
    part.awaits_peer = !part.has_arrived();
    advance(over, part);
  }

  void advance(lane_session& over, fragment& part) {
    if (part.awaits_peer || part.on_device > 0) return;
    transfer& work = *part.parent;
    over.end_fragment(part);
    fragments_.recycle(part);
    fragment_ended(work);
  }

  static void fragment_ended(transfer& work) {
    if (--work.in_flight == 0 && work.unsent == 0) work.owner->on_drained(work);
  }

  void requeue(fragment& part) noexcept {
    transfer& work = *part.parent;
    part.offset += part.arrived;
    part.size -= part.arrived;
    work.replays.push_back(part);
    work.unsent += part.size;
    backlog_of(work) += part.size;
    if (work.linked()) queue_of(work).erase(work);
    queue_of(work).push_front(work);
  }

  void deny(transfer& work) noexcept {
    work.denied = true;
    halt(work);
  }

  session_set* sessions_;
  outgoing_stream* stream_;
  const time_point* now_;
  prober prober_;
  pool<fragment> fragments_{1024};
  // Reads load the other direction of the lanes, so they wait apart from what is pushed.
  std::array<std::array<list<transfer, transfer>, 3>, 2> queues_;
  std::array<std::array<std::uint64_t, 3>, 2> backlogs_{};
  unsigned fragments_sent_ = 1;
  std::uint32_t preferred_ = 0;
  bool tried_inline_ = false;
  time_point urgent_until_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
