#pragma once

#include <array>
#include <deque>

#include "protocol/sim/host.hpp"

namespace sim {

/// The messages of one tag in one direction, and the check that each arrives once, whole and in
/// order. Some of its receives are masked. If all are, its messages have several tags.
class flow : immovable {
 public:
  /// Cancelling a transfer frees a message or a receive for another partner, behind those that have
  /// matched meanwhile. So order can be checked only if one of the two is ruled out.
  enum class mode : std::uint8_t {
    pipelined,  // Many receives at once, and nothing is cancelled while it moves.
    serial,     // One receive at a time.
    unrestricted,
  };

  flow(stage& world, user_memory& memory, host& from, host& to, std::uint64_t tag,
       std::size_t largest, mode how)
      : world_(&world),
        memory_(&memory),
        from_(&from),
        to_(&to),
        key_{tag / 2, tag % 2},
        largest_(largest),
        mode_(how),
        masked_one_in_(world.rng.below(4)) {}

  host& sender() const noexcept { return *from_; }
  host& receiver() const noexcept { return *to_; }
  std::size_t largest() const noexcept { return largest_; }

  void send(bool cancel) {
    const std::size_t number = messages_.size();
    const std::size_t size = world_->rng.one_in(4)
                                 ? world_->rng.spread(0, largest_)
                                 : largest_ - world_->rng.below(1 + (largest_ / 2));
    const std::uint64_t variant = masked_one_in_ == 1 ? world_->rng.below(variants) : 0;
    messages_.push_back({.size = size, .variant = variant});
    request_params params = params_for(request_params::kind::send);
    params.key = {tag_of(messages_.back()), key_.space};
    params.urgency = world_->rng.urgency();
    // Bytes suit any type, so the rest of the code is free to number even an empty message.
    params.type = type_code(number << 8);
    ++sending_;
    buffer& data = memory_->lend_filled(size, pattern_of(number));
    const extent_vector extents = maybe_split(world_->rng, data.memory);
    fill(extents, pattern_of(number));
    operation& started = from_->submit(
        params, &data, [this, number](const operation& done) { sent(number, done); }, extents);
    if (cancel) cancel_later(*from_, started);
  }

  void receive(bool cancel) {
    if (mode_ == mode::serial && receiving_ > 0) return;
    const bool probing = world_->injecting_faults && world_->rng.one_in(12);
    const bool too_small = world_->injecting_faults && world_->rng.one_in(16);
    request_params params =
        params_for(probing ? request_params::kind::probe : request_params::kind::recv);
    params.key = key_;
    if (world_->rng.one_in(masked_one_in_))
      params.ignored_tag_bits = (world_->rng.one_in(2) ? variants - 1 : UINT64_MAX)
                                << variant_shift;
    const std::size_t number = receives_.size();
    receives_.emplace_back();
    ++receiving_;
    buffer* room = probing ? nullptr : &memory_->lend(too_small ? largest_ / 2 : largest_, true);
    operation& started = to_->submit(
        params, room, [this, number](const operation& done) { received(number, done); },
        maybe_split(world_->rng, probing ? bytes() : room->memory));
    receives_[number].request = &started;
    if (cancel) cancel_later(*to_, started);
  }

  void flush(bool cancel) {
    operation& started = from_->submit(params_for(request_params::kind::flush), nullptr,
                                       [this, count = completed_](const operation& done) {
                                         if (done.outcome == success)
                                           flushed_ = std::max(flushed_, count);
                                       });
    if (cancel) from_->cancel_later(started);
  }

  /// Keeps receives posted. True once nothing more is owed, or nothing more can be had.
  bool drain() {
    if (to_->gave_up || refused_) return true;
    if (sending_ == 0 && owed_ == 0 && !world_->may_end) return true;
    if (to_->is_away() || receiving_ > 0) return false;
    for (std::size_t count = std::min<std::size_t>(sending_ + owed_, 256); count > 1; --count)
      receive(false);
    receive(false);
    return false;
  }

  void cancel_receives() {
    for (const receipt& each : receives_) to_->cancel(*each.request);
  }

  /// `complete` says that the sender's completed sends have been promised to arrive.
  void check_delivery(bool complete) const {
    std::array<std::size_t, variants> earliest{};
    for (const receipt& each : receives_) {
      if (!each.in_order) continue;
      std::size_t& least = earliest.at(messages_[each.message].variant);
      world_->check(each.message >= least, "order: message ", each.message, " came too late");
      least = each.message + 1;
    }
    if (to_->gave_up) return;
    for (const message& each : messages_) {
      const bool promised = each.rank != 0 && (complete || each.rank <= flushed_);
      world_->check(each.delivered || !promised, "loss: a message that was sent never arrived");
      // On a failed channel, a message that will never come keeps back those behind it.
      if (!each.delivered && !complete) return;
    }
  }

 private:
  static constexpr std::uint64_t variants = 4;
  static constexpr int variant_shift = 8;

  struct message {
    std::size_t size = 0;
    std::uint64_t variant = 0;
    std::size_t rank = 0;  // Its place among the sends that succeeded, from 1.
    bool delivered = false;
  };

  struct receipt {
    operation* request = nullptr;
    std::size_t message = 0;
    bool in_order = false;  // Whether it took a message, and has to have taken it in turn.
  };

  std::uint64_t tag_of(const message& which) const noexcept {
    return key_.tag | (which.variant << variant_shift);
  }

  std::uint64_t pattern_of(std::size_t number) const noexcept {
    return (number * 16) + (key_.tag * 4) + (key_.space * 2) + from_->side;
  }

  void cancel_later(host& on, operation& which) {
    on.cancel_later(which, [this, &which] {
      return mode_ != mode::pipelined || which.where != request::stage::moving;
    });
  }

  void sent(std::size_t number, const operation& done) {
    --sending_;
    if (done.outcome != success) return;
    message& which = messages_[number];
    which.rank = ++completed_;
    if (!which.delivered) ++owed_;
    world_->check(which.delivered || which.size <= limits::long_message,
                  "a large send completed before its receive");
  }

  void received(std::size_t number, const operation& done) {
    --receiving_;
    refused_ |= done.outcome == errc::closed || done.outcome == errc::peer_lost;
    saw_closed_ |= done.outcome == errc::closed;
    if (done.outcome != success && done.outcome != errc::message_too_long) return;
    world_->check(!saw_closed_, "loss: a receive was told `closed` while a message waited for it");
    const std::size_t found = done.found_type.bits() >> 8;
    world_->check(found < messages_.size() && messages_[found].size == done.found_size,
                  "wrong bytes: a message that nobody sent");
    message& which = messages_[found];
    world_->check(done.found_tag == tag_of(which), "a message came under another tag");
    world_->check(!which.delivered, "duplicate: message ", found, " arrived twice");
    if (done.what == request_params::kind::probe) return;
    world_->check((done.outcome == success) == (which.size <= done.payload().size()),
                  "a message's length was misjudged");
    world_->check(done.outcome != success ||
                      holds(done.buffer, done.extent_storage, which.size, pattern_of(found)),
                  "wrong bytes: message ", found);
    which.delivered = true;
    if (which.rank != 0) --owed_;
    receives_[number].message = found;
    receives_[number].in_order =
        mode_ == mode::serial || (mode_ == mode::pipelined && !from_->gave_up);
  }

  stage* world_;
  user_memory* memory_;
  host* from_;
  host* to_;
  match_key key_;
  std::size_t largest_;
  mode mode_;
  std::uint64_t masked_one_in_;

  std::vector<message> messages_;
  std::vector<receipt> receives_;
  std::size_t sending_ = 0;
  std::size_t receiving_ = 0;
  std::size_t completed_ = 0;
  std::size_t flushed_ = 0;
  std::size_t owed_ = 0;
  bool refused_ = false;
  bool saw_closed_ = false;
};

}  // namespace sim
