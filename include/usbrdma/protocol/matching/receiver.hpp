#pragma once

// The receiver's half of the eager and rendezvous protocols.

#include <algorithm>
#include <vector>

#include <usbrdma/protocol/engine_core.hpp>
#include <usbrdma/protocol/matching/credit_issuer.hpp>
#include <usbrdma/protocol/matching/eager_store.hpp>
#include <usbrdma/protocol/matching/match_table.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The receiving side of messages: it matches them with receives, and takes in the large ones.
class receiver : immovable {
 public:
  explicit receiver(engine_core& core) : core_(&core) {}

  /// Starts a receive or a probe, or restarts one whose message was withdrawn.
  void submit(request& recv) {
    if (unexpected_message* message = find_message(recv)) {
      if (recv.what == request_params::kind::probe) return answer_probe(recv, message->summary());
      table_.remove(*message);
      return deliver(*message, recv);
    }
    recv.where = request::stage::posted;
    recv.transfer_id = 0;
    table_.add(recv);
    if (!recv.is_masked()) credit_.ask_for(recv.key);
    credit_.extend();
    if (is_large(recv)) announce(recv.key);
  }

  /// For a channel that is no longer open: whether a whole message waits, which `recv` can still
  /// take. Offers in front of it are dropped, since their bytes will never come.
  bool skip_to_whole(const request& recv) noexcept {
    const auto is_whole_or_drop = [this](unexpected_message& message) {
      if (message.offer == 0) return true;
      table_.remove(message);
      offers_.erase(message.offer);
      message_pool_.recycle(message);
      return false;
    };
    if (recv.is_masked()) {
      // One walk, since each search under a mask starts from the oldest message.
      const tag_pattern pattern(recv.key, recv.ignored_tag_bits);
      for (envelope& each : table_.messages()) {
        if (pattern.matches(each.key) && is_whole_or_drop(static_cast<unexpected_message&>(each)))
          return true;
      }
      return false;
    }
    while (unexpected_message* message = find_message(recv)) {
      if (is_whole_or_drop(*message)) return true;
    }
    return false;
  }

  bool is_closed(std::uint64_t space) const noexcept {
    return !closed_spaces_.empty() && std::ranges::binary_search(closed_spaces_, space);
  }

  /// Drops the messages of `space` that wait, and from now on each that finds no receive.
  void close_space(std::uint32_t space) {
    if (is_closed(space)) return;
    closed_spaces_.insert(std::ranges::upper_bound(closed_spaces_, space), space);
    for (envelope& message : table_.messages()) {
      if (message.key.space != space) continue;
      table_.remove(message);
      discard(static_cast<unexpected_message&>(message));
    }
  }

  void cancel(request& recv) {
    if (recv.where == request::stage::posted) {
      if (recv.transfer_id != 0) ++vain_announcements_;
      drop(recv);
      announce(recv.key);
      return core_->requests.complete(recv, errc::cancelled);
    }
    inbound& transfer = **transfers_.find(recv.transfer_id);
    unexpected_message* message = transfer.message;
    if (message == nullptr) return;
    stop(transfer);
    place(*message);
  }

  /// Removes a receive because the channel has ended. True if its transfer had been stopped, so
  /// that the receive has no message and may match another.
  bool drop(request& recv) noexcept {
    if (recv.where == request::stage::moving)
      return (*transfers_.find(recv.transfer_id))->message == nullptr;
    table_.remove(recv);
    end_announcement(recv);
    return false;
  }

  void piggyback_credit() { credit_.piggyback(); }

  bool awaits_peer() const noexcept { return !stopping_.empty(); }

  void tick() {
    while (inbound* late = stopping_.next_expired(core_->now)) {
      core_->sessions.fail_direct("the peer did not confirm a cancelled receive");
      core_->requests.hold(end(*late), errc::cancelled);
    }
  }

  void on(const frame::message& header, const_bytes payload) {
    expect(payload.size() <= limits::long_message, "size of a small message");
    const std::size_t blocks = blocks_for(payload.size());
    credit_.charge_blocks(blocks);
    ++seen_;
    // A long message of the library's own can come whole without an announcement.
    const bool needs_receive = payload.size() > (header.key.is_internal() ? limits::cheaply_copied
                                                                          : limits::eager_message);
    if (needs_receive) vain_announcements_ = 0;
    const message_summary summary{header.key, header.type, payload.size()};
    if (request* recv = next_receive(summary)) {
      if (end_announcement(*recv) && !needs_receive) ++vain_announcements_;
      const errc outcome = check_match(*recv, summary);
      if (outcome == success) recv->payload().scatter(payload);
      const bool was_large = is_large(*recv);
      core_->requests.complete(*recv, outcome);
      if (was_large) announce(header.key);
      return credit_.free_blocks(blocks);
    }
    if (is_closed(header.key.space)) return credit_.free_blocks(blocks);
    unexpected_message& message = make_unexpected(summary);
    message.stored = store_.store(payload);
    table_.add(message);
  }

  void on(const frame::offer& offer, const_bytes tail) {
    expect(offer.id != 0 && offers_.find(offer.id) == nullptr, "id of an offer");
    credit_.charge(offer);
    ++seen_;
    vain_announcements_ = 0;
    unexpected_message& message = make_unexpected({offer.key, offer.type, offer.size});
    message.offer = offer.id;
    message.on_credit = offer.wanted == 0;
    if (!tail.empty()) message.pushed_to = take<std::uint64_t>(tail, "transfer of an offer");
    offers_[offer.id] = &message;
    place(message);
    offer.wanted != 0 ? credit_.ask_for(offer.key) : credit_.extend();
    announce(offer.key);
  }

  void on(const frame::withdraw& withdraw) {
    unexpected_message** found = offers_.find(withdraw.offer);
    if (found == nullptr) return;
    unexpected_message& message = **found;
    inbound* transfer = message.transfer;
    if (transfer == nullptr) {
      table_.remove(message);
    } else {
      stop(*transfer);
    }
    close_offer(message, false);
  }

  void on(const frame::stopped& stopped) {
    inbound** found = transfers_.find(stopped.transfer);
    if (found == nullptr) return;
    expect(grace_list<inbound>::is_waiting(**found), "transfer in a stopped");
    resume(end(**found));
  }

  void on(const frame::blocked& blocked) { credit_.on(blocked); }

  /// Where a chunk's bytes from `done` on belong: nowhere, if its transfer was stopped or has
  /// ended.
  bytes destination(const packet_header& chunk, std::size_t done) {
    const inbound* transfer = active(chunk);
    if (transfer == nullptr) return {};
    return transfer->recv->payload().contiguous(chunk.offset + done, chunk.size - done);
  }

  void on_chunk(const packet_header& chunk, bool kept) {
    inbound* transfer = active(chunk);
    if (transfer == nullptr) return;
    expect(kept && (chunk.kind == packet_kind::chunk || transfer->gave_keys),
           "transfer of a chunk");
    transfer->arrived += chunk.size;
    transfer->reach = std::max(transfer->reach, chunk.offset + chunk.size);
    if (transfer->message != nullptr) complete_if_whole(*transfer);
  }

  /// Restarts a receive whose transfer has ended unfinished, now that its buffer is safe.
  void resume(request& recv) {
    if (recv.cancelled || !recv.rematches) return core_->requests.complete(recv, errc::cancelled);
    last_resumed_ = ++serials_;
    submit(recv);
  }

 private:
  struct inbound;

  /// After this many announced receives in a row were cancelled or had small messages, no more are
  /// announced until a large one comes. That also bounds the frames to a peer that is away.
  static constexpr unsigned most_vain_announcements = 2;

  struct message_summary {
    match_key key;
    type_code type;
    std::uint64_t size;
  };

  /// A message that arrived before its receive, or an offer that is not yet fully received.
  struct unexpected_message : envelope {
    message_summary summary() const noexcept { return {key, type, size}; }

    type_code type;
    std::uint64_t size = 0;
    std::uint64_t offer = 0;      // Zero if its bytes are here, under `stored`.
    std::uint64_t pushed_to = 0;  // The transfer for which the sender awaits no accept.
    inbound* transfer = nullptr;
    eager_store::handle stored = 0;
    bool on_credit = false;
  };

  /// The receiving end of a transfer: one attempt to receive an offered message. That of an
  /// announced receive begins before the offer, since chunks on another lane can overtake it.
  struct inbound : grace_entry {
    std::uint64_t id = 0;
    request* recv = nullptr;
    unexpected_message* message = nullptr;  // Null before the offer, and once it is stopping.
    std::uint64_t room = 0;  // The size of the message, or before the offer that of the buffer.
    std::uint64_t arrived = 0;
    std::uint64_t reach = 0;  // The end of the furthest chunk.
    bool gave_keys = false;
  };

  static errc check_match(request& recv, const message_summary& message) noexcept {
    recv.found_tag = message.key.tag;
    recv.found_type = message.type;
    recv.found_size = message.size;
    if (!recv.type.accepts(message.type) || message.size % recv.element_size != 0)
      return errc::type_mismatch;
    const bool fits =
        recv.what == request_params::kind::probe || message.size <= recv.payload().size();
    return fits ? success : errc::message_too_long;
  }

  void answer_probe(request& probe, const message_summary& message) noexcept {
    core_->requests.complete(probe, check_match(probe, message));
  }

  unexpected_message& make_unexpected(const message_summary& summary) {
    unexpected_message& message = message_pool_.make();
    message.key = summary.key;
    message.type = summary.type;
    message.size = summary.size;
    message.serial = ++serials_;
    return message;
  }

  unexpected_message* find_message(const request& recv) noexcept {
    return static_cast<unexpected_message*>(table_.find_message(recv));
  }

  /// Takes the first receive for a message, after answering the probes that wait in front of it.
  request* next_receive(const message_summary& message) noexcept {
    while (request* recv = table_.take_receive(message.key)) {
      if (recv->what != request_params::kind::probe) return recv;
      answer_probe(*recv, message);
    }
    return nullptr;
  }

  void place(unexpected_message& message) {
    if (request* recv = next_receive(message.summary())) {
      if (is_announced_for(*recv, message)) return accept(message, announcement_of(*recv), {});
      end_announcement(*recv);
      return deliver(message, *recv);
    }
    if (is_closed(message.key.space)) return discard(message);
    table_.add(message);
  }

  static bool is_large(const request& recv) noexcept {
    return recv.payload().size() > limits::eager_message;
  }

  /// Tells the sender of the first receive for `key`, if that is likely to save a round trip.
  void announce(const match_key& key) {
    if (!core_->has(feature::no_round_trip) || vain_announcements_ >= most_vain_announcements ||
        table_.has_masked_receive())
      return;
    request* recv = table_.first_exact_receive(key);
    if (recv == nullptr || recv->transfer_id != 0 || !is_large(*recv)) return;
    if (!recv->rematches) return;  // It shares its buffer with receives on other channels.
    // An RDMA WRITE saves more, by needing no copy. Its keys go only with an `accept`, or else no
    // waiting receive could be cancelled without the peer's help.
    const auto is_direct = [](const auto& each) { return writes_directly(*each); };
    if (std::ranges::any_of(core_->sessions.all(), is_direct)) return;
    const inbound& transfer = begin(*recv);
    core_->stream.put(frame::ready{key, recv->type, transfer.room, transfer.id, seen_});
  }

  inbound& announcement_of(const request& recv) noexcept {
    return **transfers_.find(recv.transfer_id);
  }

  /// Whether `message` suits `recv`, and is the one that the sender may be pushing to it: the first
  /// with its key since the announcement. Only a resumed receive could have taken an earlier one.
  bool is_announced_for(request& recv, const unexpected_message& message) const noexcept {
    return recv.transfer_id > last_resumed_ && recv.transfer_id < message.serial &&
           message.size > 0 && check_match(recv, message.summary()) == success;
  }

  /// From now on, chunks that were pushed to this posted receive are dropped. False if it was never
  /// announced.
  bool end_announcement(request& recv) noexcept {
    if (recv.transfer_id == 0) return false;
    end(announcement_of(recv)).transfer_id = 0;
    return true;
  }

  /// Gives back the credit of a message that is in no queue. Its send succeeds.
  void discard(unexpected_message& message) {
    if (message.offer != 0) return close_offer(message, true);
    take_stored(message, nullptr);
  }

  /// Frees a small message, after copying it to `to`, if that is not null.
  void take_stored(unexpected_message& message, extent_cursor* to) {
    store_.fetch(message.stored, message.size, to);
    credit_.free_blocks(blocks_for(message.size));
    message_pool_.recycle(message);
  }

  void deliver(unexpected_message& message, request& recv) {
    const errc outcome = check_match(recv, message.summary());
    if (message.offer == 0) {
      extent_cursor to = recv.payload().from(0);
      take_stored(message, outcome == success ? &to : nullptr);
    } else if (outcome == success && message.size > 0) {
      return accept(message, begin(recv), keys_for(recv, message.size));
    } else {
      close_offer(message, true);
    }
    core_->requests.complete(recv, outcome);
  }

  static bool writes_directly(const lane_session& over) noexcept {
    return over.takes_data() && over.traits().max_direct > 0;
  }

  key_set keys_for(const request& recv, std::size_t size) {
    const bytes target = recv.payload().contiguous(0, size);
    key_set keys;
    // An accept names one address, so a message for several buffers comes through the pipes.
    if (target.size() != size) return keys;
    for (const auto& each : core_->sessions.all()) {
      if (!writes_directly(*each)) continue;
      const registration* entry = each->carrier().registration_for(target, region_use::peer_writes);
      if (entry != nullptr) keys.add({each->id(), entry->remote_key});
    }
    return keys;
  }

  inbound& begin(request& recv) {
    inbound& transfer = inbounds_.make();
    transfer.id = recv.transfer_id = ++serials_;
    transfer.recv = &recv;
    transfer.room = recv.payload().size();
    transfers_[transfer.id] = &transfer;
    return transfer;
  }

  void accept(unexpected_message& message, inbound& transfer, const key_set& keys) {
    request& recv = *transfer.recv;
    transfer.message = &message;
    transfer.room = message.size;
    transfer.gave_keys = !keys.entries().empty();
    message.transfer = &transfer;
    recv.where = request::stage::moving;
    expect(std::max(transfer.reach, transfer.arrived) <= message.size, "range of a chunk");
    if (message.pushed_to != transfer.id) {
      const std::byte* start =
          transfer.gave_keys ? recv.payload().contiguous(0, 1).data() : nullptr;
      core_->stream.put(
          frame::accept{message.offer, transfer.id, reinterpret_cast<std::uintptr_t>(start)},
          std::as_bytes(keys.entries()));
    }
    recv.on_matched();
    complete_if_whole(transfer);
  }

  void complete_if_whole(inbound& transfer) {
    if (transfer.arrived < transfer.room) return;
    close_offer(*transfer.message, true);
    core_->requests.complete(end(transfer), success);
  }

  inbound* active(const packet_header& chunk) {
    inbound** found = transfers_.find(chunk.id);
    if (found == nullptr || grace_list<inbound>::is_waiting(**found)) return nullptr;
    const inbound& transfer = **found;
    const bool inside = fits(chunk.offset, chunk.size, transfer.room);
    expect(inside && chunk.size <= transfer.room - transfer.arrived, "range of a chunk");
    return *found;
  }

  /// Detaches a transfer from its message. Chunks that come through a pipe are dropped from now on.
  /// An RDMA WRITE bypasses the engine, so if the sender was given keys, the receive has to wait
  /// for its `stopped` frame or for a fence.
  void stop(inbound& transfer) {
    core_->stream.put(frame::stop{transfer.message->offer, transfer.id});
    std::exchange(transfer.message, nullptr)->transfer = nullptr;
    if (transfer.gave_keys) return stopping_.add(transfer, core_->now);
    resume(end(transfer));
  }

  request& end(inbound& transfer) noexcept {
    request& recv = *transfer.recv;
    stopping_.remove(transfer);
    transfers_.erase(transfer.id);
    inbounds_.recycle(transfer);
    return recv;
  }

  void close_offer(unexpected_message& message, bool taken) {
    core_->stream.put(frame::done{message.offer, taken ? 1U : 0U});
    offers_.erase(message.offer);
    if (message.on_credit) credit_.free_offer();
    message_pool_.recycle(message);
  }

  engine_core* core_;
  match_table table_;
  credit_issuer credit_{core_->stream, table_};
  eager_store store_;
  pool<unexpected_message> message_pool_{limits::eager_blocks};
  std::uint64_t serials_ = 0;
  std::vector<std::uint32_t> closed_spaces_;  // Sorted. Only this side's calls add to it.

  flat_map<std::uint64_t, unexpected_message*> offers_;
  pool<inbound> inbounds_{64};
  flat_map<std::uint64_t, inbound*> transfers_;
  grace_list<inbound> stopping_;

  std::uint64_t seen_ = 0;          // Messages and offers.
  std::uint64_t last_resumed_ = 0;  // When, in `serials_`, a receive last went back into the table.
  unsigned vain_announcements_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
