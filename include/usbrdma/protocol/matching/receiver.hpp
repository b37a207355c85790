#pragma once

// The receiver's half of the eager and rendezvous protocols.

#include <algorithm>
#include <vector>

#include <usbrdma/protocol/engine_core.hpp>
#include <usbrdma/protocol/matching/eager_store.hpp>
#include <usbrdma/protocol/matching/match_table.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The receiving side of messages: it matches them with receives, takes in the large ones, and
/// returns credit.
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
    table_.add(recv);
    if (!recv.is_masked()) ask_for(recv.key);
    extend_credit();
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
      drop(recv);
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
    return false;
  }

  bool awaits_peer() const noexcept { return !stopping_.empty(); }

  void tick() {
    while (inbound* late = stopping_.next_expired(core_->now)) {
      core_->sessions.fail_direct("the peer did not confirm a cancelled receive");
      core_->requests.hold(end(*late), errc::cancelled);
    }
  }

  void on(const frame::message& header, const_bytes payload) {
    expect(payload.size() <= limits::eager_message, "size of a small message");
    const std::size_t blocks = blocks_for(payload.size());
    used_.blocks += blocks;
    expect(used_.blocks - reported_.blocks <= limits::eager_blocks, "credit of a small message");
    const message_summary summary{header.key, header.type, payload.size()};
    if (request* recv = next_receive(summary)) {
      const errc outcome = check_match(*recv, summary);
      if (outcome == success) recv->payload().scatter(payload);
      core_->requests.complete(*recv, outcome);
      return free(blocks, 0);
    }
    if (is_closed(header.key.space)) return free(blocks, 0);
    unexpected_message& message = make_unexpected(summary);
    message.stored = store_.store(payload);
    table_.add(message);
  }

  void on(const frame::offer& offer) {
    expect(offer.id != 0 && offers_.find(offer.id) == nullptr, "id of an offer");
    if (offer.wanted != 0) {
      expect(wanted_.find(offer.key) != nullptr, "tag of a wanted offer");
      wanted_.erase(offer.key);
    } else {
      expect(++used_.offers - reported_.offers <= limits::offers, "credit of an offer");
    }
    unexpected_message& message = make_unexpected({offer.key, offer.type, offer.size});
    message.offer = offer.id;
    message.on_credit = offer.wanted == 0;
    offers_[offer.id] = &message;
    place(message);
    offer.wanted != 0 ? ask_for(offer.key) : extend_credit();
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
    expect((*found)->message == nullptr, "transfer in a stopped");
    resume(end(**found));
  }

  void on(const frame::blocked& blocked) {
    round_ = blocked.round;
    wanted_ = {};
    if (round_ == 0) return;
    free(0, 0);
    table_.for_each_tag([this](const match_key& key) { ask_for(key); });
    extend_credit();
  }

  /// Where a chunk's bytes from `done` on belong: nowhere, if its transfer has been stopped.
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
    transfer->missing -= chunk.size;
    if (transfer->missing > 0) return;
    close_offer(*transfer->message, true);
    core_->requests.complete(end(*transfer), success);
  }

  /// Restarts a receive whose transfer has ended unfinished, now that its buffer is safe.
  void resume(request& recv) {
    if (recv.cancelled || !recv.rematches) return core_->requests.complete(recv, errc::cancelled);
    submit(recv);
  }

 private:
  struct inbound;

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
    std::uint64_t offer = 0;  // Zero if its bytes are here, under `stored`.
    inbound* transfer = nullptr;
    eager_store::handle stored = 0;
    bool on_credit = false;
  };

  /// The receiving end of a transfer: one attempt to receive an offered message.
  struct inbound : grace_entry {
    std::uint64_t id = 0;
    request* recv = nullptr;
    unexpected_message* message = nullptr;  // Null once it is stopping.
    std::uint64_t missing = 0;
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
    if (request* recv = next_receive(message.summary())) return deliver(message, *recv);
    if (is_closed(message.key.space)) return discard(message);
    table_.add(message);
  }

  /// Gives back the credit of a message that is in no queue. Its send succeeds.
  void discard(unexpected_message& message) {
    if (message.offer != 0) return close_offer(message, true);
    take_stored(message, nullptr);
  }

  /// Frees a small message, after copying it to `to`, if that is not null.
  void take_stored(unexpected_message& message, extent_cursor* to) {
    store_.fetch(message.stored, message.size, to);
    free(blocks_for(message.size), 0);
    message_pool_.recycle(message);
  }

  void deliver(unexpected_message& message, request& recv) {
    const errc outcome = check_match(recv, message.summary());
    if (message.offer == 0) {
      extent_cursor to = recv.payload().from(0);
      take_stored(message, outcome == success ? &to : nullptr);
    } else if (outcome == success && message.size > 0) {
      return accept(message, recv);
    } else {
      close_offer(message, true);
    }
    core_->requests.complete(recv, outcome);
  }

  void accept(unexpected_message& message, request& recv) {
    const bytes target = recv.payload().contiguous(0, message.size);
    // An accept names one address, so a message for several buffers comes through the pipes.
    const bool is_contiguous = target.size() == message.size;
    key_set keys;
    for (const auto& each : core_->sessions.all()) {
      if (!is_contiguous || !each->takes_data() || each->traits().max_direct == 0) continue;
      const registration* entry = each->carrier().registration_for(target, region_use::peer_writes);
      if (entry != nullptr) keys.add({each->id(), entry->remote_key});
    }
    inbound& transfer = inbounds_.make();
    transfer.id = recv.transfer_id = ++serials_;
    transfer.recv = &recv;
    transfer.message = &message;
    transfer.missing = message.size;
    transfer.gave_keys = !keys.entries().empty();
    transfers_[transfer.id] = message.transfer = &transfer;
    recv.where = request::stage::moving;
    const auto address = transfer.gave_keys ? reinterpret_cast<std::uintptr_t>(target.data()) : 0;
    core_->stream.put(frame::accept{message.offer, transfer.id, address},
                      std::as_bytes(keys.entries()));
    recv.on_matched();
  }

  inbound* active(const packet_header& chunk) {
    inbound** found = transfers_.find(chunk.id);
    if (found == nullptr || (*found)->message == nullptr) return nullptr;
    const bool inside = fits(chunk.offset, chunk.size, (*found)->message->size);
    expect(inside && chunk.size <= (*found)->missing, "range of a chunk");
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
    if (message.on_credit) free_offer();
    message_pool_.recycle(message);
  }

  void free_offer() {
    if (extra_offers_ == 0) return free(0, 1);
    --extra_offers_;
    extend_credit();
  }

  /// A `want` names one tag, so it cannot serve a masked receive. While one waits and the sender
  /// has no credit for offers, this returns the credit of offers that are still held.
  void extend_credit() {
    if (round_ == 0 || used_.offers - freed_.offers != limits::offers) return;
    if (!table_.has_masked_receive() && wanted_.size() < limits::wanted_tags) return;
    const std::size_t count = std::min(limits::offers / 4, limits::extra_offers - extra_offers_);
    extra_offers_ += count;
    free(0, count);
  }

  void free(std::size_t blocks, std::size_t offers) {
    freed_.blocks += blocks;
    freed_.offers += offers;
    const std::size_t offer_batch = round_ != 0 ? 1 : limits::offers / 4;
    if (freed_.blocks - reported_.blocks < limits::eager_blocks / 8 &&
        freed_.offers - reported_.offers < offer_batch)
      return;
    reported_ = freed_;
    core_->stream.put(reported_);
  }

  /// While the sender's offers are out of credit, tells the sender of a tag that a receive waits
  /// for.
  void ask_for(const match_key& key) {
    if (round_ == 0 || wanted_.find(key) != nullptr || wanted_.size() >= limits::wanted_tags)
      return;
    if (!table_.has_exact_receive(key)) return;
    wanted_[key] = true;
    core_->stream.put(frame::want{key, round_});
  }

  engine_core* core_;
  match_table table_;
  eager_store store_;
  pool<unexpected_message> message_pool_{limits::eager_blocks};
  std::uint64_t serials_ = 0;
  std::vector<std::uint32_t> closed_spaces_;  // Sorted. Only this side's calls add to it.

  flat_map<std::uint64_t, unexpected_message*> offers_;
  pool<inbound> inbounds_{64};
  flat_map<std::uint64_t, inbound*> transfers_;
  grace_list<inbound> stopping_;

  frame::credit used_{};
  frame::credit freed_{};
  frame::credit reported_{};
  std::size_t extra_offers_ = 0;  // Held, though `freed_` counts them.
  flat_map<match_key, bool> wanted_;
  std::uint64_t round_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
