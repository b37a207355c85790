#pragma once

// The sender's half of the eager and rendezvous protocols, with their credit.

#include <optional>

#include <usbrdma/protocol/engine_core.hpp>
#include <usbrdma/protocol/matching/ready_table.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The sending side of messages. A small one is copied into the stream while there is credit. Any
/// other is offered, and pushed once the receiver accepts it, or at once if its receive is `ready`.
class sender final : transfer_owner, immovable {
 public:
  explicit sender(engine_core& core) : core_(&core) {}

  void submit(request& send) {
    if (send.urgency == priority::urgent) core_->stripes.note_urgency();
    if (!waiting_.empty() || !try_start(send)) return enqueue(send);
    // The offer of a pushed message waits for the pump, and shares a system call with its bytes.
    const bool is_pushed = send.where == request::stage::moving && find(send.offer_id)->unconfirmed;
    if (!is_pushed) core_->stripes.try_send_inline();
  }

  /// Leaves a send for the next pump. Unlike `submit`, this is safe while a session delivers.
  void enqueue(request& send) noexcept {
    send.where = request::stage::waiting;
    waiting_.push_back(send);
  }

  /// Starts the sends for which acknowledgements have made room.
  void pump() {
    while (request* send = waiting_.pop_front()) {
      if (!try_start(*send)) return waiting_.push_front(*send);
    }
  }

  void cancel(request& send) {
    if (send.where == request::stage::moving) return withdraw(**offers_.find(send.offer_id));
    const bool is_sent_anyway = send.where == request::stage::copied;
    unqueue(send);
    core_->requests.complete(send, is_sent_anyway ? success : errc::cancelled);
  }

  /// Removes a send because the channel has ended. True if it was delivered all the same.
  bool drop(request& send) noexcept {
    if (send.where == request::stage::moving) return (*offers_.find(send.offer_id))->taken == true;
    unqueue(send);
    return false;
  }

  bool awaits_peer() const noexcept { return !cancelling_.empty(); }

  void tick() {
    while (outbound* late = cancelling_.next_expired(core_->now)) give_up(*late);
  }

  void on(const frame::accept& accept, const_bytes tail) {
    route next{accept.transfer, accept.address, {}};
    expect(tail.size() <= limits::direct_sessions * sizeof(session_rkey), "count of keys");
    while (!tail.empty()) next.keys.add(take<session_rkey>(tail, "key"));
    outbound* offer = find(accept.offer);
    if (offer == nullptr || offer->withdrawn) return;
    if (std::exchange(offer->unconfirmed, false)) {
      if (accept.transfer == offer->target) return;
      core_->stripes.halt(*offer);
    }
    const bool expected =
        offer->halted && !offer->next_route && !offer->taken && offer->local.size() > 0;
    expect(expected, "offer in an accept");
    offer->was_started = true;
    offer->next_route = next;
    advance(*offer);
  }

  void on(const frame::ready& ready) {
    outbound* offer = find(readies_.on_ready(ready));
    if (offer != nullptr && !offer->was_started && !offer->withdrawn && !offer->taken)
      push(*offer, ready);
  }

  void on(const frame::stop& stop) {
    outbound* offer = find(stop.offer);
    if (offer != nullptr && offer->next_route && offer->next_route->transfer == stop.transfer) {
      offer->next_route.reset();
    } else if (offer != nullptr && offer->target == stop.transfer) {
      core_->stripes.halt(*offer);
      offer->owes_stopped = offer->in_flight > 0;
      if (offer->owes_stopped) return;
    }
    core_->stream.put(frame::stopped{stop.transfer});
  }

  void on(const frame::done& done) {
    outbound* offer = find(done.offer);
    if (offer == nullptr) return;
    expect(!offer->taken && (done.taken != 0 || offer->withdrawn), "offer in a done");
    offer->taken = done.taken != 0;
    core_->stripes.halt(*offer);
    advance(*offer);
  }

  void on(const frame::credit& credit) {
    expect(credit.blocks >= freed_.blocks && credit.blocks <= used_.blocks, "credit for blocks");
    expect(credit.offers >= freed_.offers && credit.offers <= used_.offers, "credit for offers");
    freed_ = credit;
    while (!parked_.empty() && has_offer_credit()) {
      request& send = *parked_.front();
      unqueue(send);
      offer(send, false);
    }
    if (round_ != 0 && parked_.empty()) {
      round_ = 0;
      tags_ = {};
      core_->stream.put(frame::blocked{0});
    }
  }

  void on(const frame::want& want) {
    if (round_ == 0 || want.round != round_) return;
    tag_state& tag = tags_[want.key];
    expect(!tag.wanted && wanted_count_ < limits::wanted_tags, "tag in a want");
    if (request* send = tag.parked.front()) {
      unqueue(*send);
      offer(*send, true);
    } else {
      tag.wanted = true;
      ++wanted_count_;
    }
  }

 private:
  struct route {
    std::uint64_t transfer;
    std::uint64_t address;
    key_set keys;
  };

  /// An offer. It outlives its send if fragments are still in flight when that is cancelled.
  struct outbound : transfer, grace_entry {
    std::uint64_t id = 0;
    request* send = nullptr;
    key_set route_keys;
    std::optional<route> next_route;  // An accept that waits for an earlier attempt to drain.
    std::optional<bool> taken;        // From the receiver's `done` frame.
    bool unconfirmed = false;         // Pushed to a `ready` receive, with no accept so far.
    bool was_started = false;
    bool withdrawn = false;
    bool owes_stopped = false;
  };

  /// Kept while offers are out of credit: the parked sends of one tag, or else whether the receiver
  /// has sent a `want` for it.
  struct tag_state {
    list<request, in_tag> parked;
    bool wanted = false;
  };

  outbound* find(std::uint64_t id) noexcept {
    outbound** found = offers_.find(id);
    return found != nullptr ? *found : nullptr;
  }

  bool has_offer_credit() const noexcept { return used_.offers - freed_.offers < limits::offers; }

  bool can_go_eagerly(const request& send) noexcept {
    const std::size_t size = send.payload().size();
    // The stream has no priorities, so bulk stays out of it unless it is tiny.
    const bool suits = send.urgency == priority::bulk
                           ? size <= 1024
                           : size <= limits::eager_message || is_quicker_whole(send.key, size);
    return suits && used_.blocks - freed_.blocks + blocks_for(size) <= limits::eager_blocks;
  }

  /// Whether a long message would arrive sooner in the stream, which copies it at each end. Where
  /// several are in flight, they hide each other's round trips.
  bool is_quicker_whole(const match_key& key, std::size_t size) noexcept {
    if (size > limits::long_message || !core_->has(feature::no_round_trip)) return false;
    if (offers_.size() > 0 || core_->stream.taken() > limits::stream_bytes / 4) return false;
    const bool is_ready = readies_.find(key) != nullptr;
    // A user's send of this size is promised to complete only if there is a receive for it.
    if (is_ready ? size > limits::cheaply_copied : !key.is_internal()) return false;
    return gains_little_as_a_transfer(core_->sessions, size, is_ready);
  }

  /// False if the send has to wait for room in the stream.
  bool try_start(request& send) {
    const tag_state* tag = round_ != 0 ? tags_.find(send.key) : nullptr;
    if (tag != nullptr && !tag->parked.empty()) {
      park(send);
    } else if (can_go_eagerly(send)) {
      if (!core_->stream.try_put(send)) return false;
      used_.blocks += blocks_for(send.payload().size());
      readies_.on_sent(send.key, 0);
    } else if (has_offer_credit()) {
      offer(send, false);
    } else if (tag != nullptr) {
      tags_.erase(send.key);
      --wanted_count_;
      offer(send, true);
    } else {
      park(send);
    }
    return true;
  }

  void park(request& send) {
    if (round_ == 0) {
      round_ = ++rounds_;
      wanted_count_ = 0;
      core_->stream.put(frame::blocked{round_});
    }
    send.where = request::stage::parked;
    parked_.push_back(send);
    tags_[send.key].parked.push_back(send);
  }

  void unqueue(request& send) noexcept {
    if (send.where == request::stage::waiting) return waiting_.erase(send);
    if (send.where == request::stage::copied) return core_->stream.forget(send);
    parked_.erase(send);
    list<request, in_tag>& same_tag = tags_.find(send.key)->parked;
    same_tag.erase(send);
    if (same_tag.empty()) tags_.erase(send.key);
  }

  void offer(request& send, bool wanted) {
    outbound& entry = outbounds_.make();
    entry.id = send.offer_id = ++last_id_;
    entry.send = &send;
    entry.owner = this;
    entry.urgency = send.urgency;
    entry.local = send.payload();
    entry.keys = &entry.route_keys;
    entry.halted = true;
    offers_[entry.id] = &entry;
    send.where = request::stage::moving;
    if (!wanted) ++used_.offers;
    if (const frame::ready* ready = readies_.find(send.key)) push(entry, *ready);
    core_->stream.put(
        frame::offer{send.key, send.type, entry.local.size(), entry.id, wanted ? 1U : 0U},
        entry.unconfirmed ? bytes_of(entry.target) : const_bytes());
    readies_.on_sent(send.key, entry.id);
  }

  void push(outbound& offer, const frame::ready& ready) {
    const std::size_t size = offer.local.size();
    if (size == 0 || size > std::min<std::uint64_t>(ready.capacity, limits::pushed_message)) return;
    if (!ready.type.accepts(offer.send->type)) return;
    offer.target = ready.transfer;
    offer.unconfirmed = offer.was_started = true;
    core_->stripes.start(offer);
  }

  void withdraw(outbound& offer) {
    // The message can still arrive only if all its bytes have been sent. In that case the
    // receiver's `done` frame decides whether the send succeeded.
    const bool undecided = !offer.halted && offer.unsent == 0;
    core_->stripes.halt(offer);
    offer.next_route.reset();
    if (!offer.taken) core_->stream.put(frame::withdraw{offer.id});
    offer.withdrawn = true;
    if (undecided || offer.on_devices > 0) return cancelling_.add(offer, core_->now);
    give_up(offer);
  }

  void give_up(outbound& offer) {
    core_->stripes.abandon(offer);
    core_->requests.hold(*std::exchange(offer.send, nullptr),
                         offer.taken == true ? success : errc::cancelled);
    advance(offer);
  }

  void on_drained(transfer& work) override { advance(static_cast<outbound&>(work)); }

  void advance(outbound& offer) {
    if (offer.in_flight > 0) return;
    if (std::exchange(offer.owes_stopped, false)) core_->stream.put(frame::stopped{offer.target});
    if (offer.taken || offer.send == nullptr) {
      if (offer.send != nullptr)
        core_->requests.complete(*offer.send, offer.taken == true ? success : errc::cancelled);
      cancelling_.remove(offer);
      offers_.erase(offer.id);
      outbounds_.recycle(offer);
    } else if (const std::optional<route> next = std::exchange(offer.next_route, {})) {
      offer.target = next->transfer;
      offer.address = next->address;
      offer.route_keys = next->keys;
      core_->stripes.start(offer);
    }
  }

  engine_core* core_;
  list<request, request> waiting_;
  frame::credit used_{};
  frame::credit freed_{};

  pool<outbound> outbounds_{64};
  flat_map<std::uint64_t, outbound*> offers_;
  grace_list<outbound> cancelling_;
  std::uint64_t last_id_ = 0;
  ready_table readies_;

  list<request, request> parked_;
  flat_map<match_key, tag_state> tags_;
  std::size_t wanted_count_ = 0;
  std::uint64_t round_ = 0;  // Nonzero while the receiver has been told that offers are parked.
  std::uint64_t rounds_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
