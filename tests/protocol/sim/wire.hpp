#pragma once

#include <array>
#include <deque>
#include <functional>
#include <memory>

#include "protocol/sim/memory.hpp"

namespace sim {

inline duration time_for(std::size_t size, double rate) {
  return saturate(std::chrono::duration<double>(static_cast<double>(size) / rate));
}

/// What all the sessions of one lane have in common.
struct cable {
  static constexpr double burst_rate = 4e9;

  lane_traits traits;
  double rate = 0;  // In bytes a second.
  duration latency{};
  duration jitter{};       // Each frame takes up to this much longer.
  std::size_t burst = 0;   // A token bucket: so many bytes can leave at `burst_rate` after a pause.
  std::size_t window = 0;  // The bytes that may be sent and not yet read.
  std::uint64_t loss = 0;  // While faults are on, one frame in this many has to be sent again.
  bool carries = true;
  std::array<time_point, 2> stalled_until{};  // For the frames from each side.
  time_point unplugged_until;
};

/// One end of one session of a lane, with the frames that are on their way from it. It behaves as
/// badly as `lane` allows: what has left may land however late, until the far end's fence is
/// complete.
class wire_end : immovable {
 public:
  wire_end(stage& world, user_memory& memory, cable& over, std::size_t side,
           std::function<void()> wake_host)
      : world_(&world),
        memory_(&memory),
        cable_(&over),
        side_(side),
        wake_host_(std::move(wake_host)) {}

  void join(wire_end& far) noexcept { far_ = &far; }
  const lane_traits& traits() const noexcept { return cable_->traits; }
  bool is_fencing() const noexcept { return state_ == state::fencing; }
  bool is_gone() const noexcept { return state_ == state::fenced && !owes_fenced_; }

  /// The bytes that its pipe has taken since the last call.
  std::size_t take_count_sent() noexcept { return std::exchange(count_sent_, 0); }

  /// From now on nothing from this end arrives, and nobody is told.
  void mute() noexcept { muted_ = true; }

  bool reaches_far_end() const noexcept {
    return flying_.empty() && !muted_ && !far_->muted_ && far_->state_ == state::open &&
           std::ranges::max(cable_->stalled_until) <= world_->now;
  }

  void report_failure() {
    broken_ = true;
    wake_host_();
  }

  void start(lane_sink& sink) {
    sink_ = &sink;
    wake_host_();
  }

  std::size_t send(std::span<const const_bytes> parts) {
    const heap::charge ours(false);
    world_->check(state_ == state::open, "a lane was used after its fence");
    std::vector<std::byte> taken;
    for (const const_bytes part : parts) {
      memory_->touch(part, false, "a lane was asked to send");
      const std::size_t count = std::min(part.size(), cable_->window - unread_ - taken.size());
      taken.insert(taken.end(), part.data(), part.data() + count);
      wants_room_ |= count < part.size();
    }
    const std::size_t count = taken.size();
    unread_ += count;
    count_sent_ += count;
    // A sound cable delivers at least once a millisecond. Another may hold back all until its end.
    const std::size_t largest =
        world_->cables_are_sound ? static_cast<std::size_t>(cable_->rate * 1e-3) : count;
    for (const_bytes rest = taken; !rest.empty();) {
      const bool is_cut = rest.size() == count && world_->rng.one_in(4);
      const const_bytes piece =
          rest.first(std::min(largest, is_cut ? world_->rng.spread(1, count) : rest.size()));
      held_.push_back({.data = {piece.begin(), piece.end()}});
      rest = rest.subspan(piece.size());
    }
    if (traits().max_direct == 0) flush();
    return count;
  }

  void post(const direct_transfer& transfer) {
    const heap::charge ours(false);
    const bool reading = transfer.what == direct_transfer::way::read;
    world_->check(state_ == state::open && ++on_device_ <= traits().direct_depth &&
                      !transfer.local.empty() && transfer.local.size() <= traits().max_direct &&
                      (!reading || traits().direct_reads),
                  "a direct transfer is beyond what its lane can do");
    if (reading) return held_.push_back({.what = frame::kind::read, .transfer = transfer});
    // In two frames, so that a write can be torn.
    direct_transfer head = transfer;
    direct_transfer tail = transfer;
    head.local = transfer.local.first(world_->rng.below(transfer.local.size()));
    head.cookie = nullptr;
    tail.local = transfer.local.subspan(head.local.size());
    tail.remote_address += head.local.size();
    if (!head.local.empty()) held_.push_back({.what = frame::kind::write, .transfer = head});
    held_.push_back({.what = frame::kind::write, .transfer = tail});
  }

  void flush() {
    const heap::charge ours(false);
    for (frame& each : held_) launch(std::move(each));
    held_.clear();
  }

  const registration* registration_for(const_bytes memory) {
    const buffer* owner = traits().max_direct > 0 ? memory_->find(memory) : nullptr;
    const bool pending = world_->rng.one_in(16);
    return owner != nullptr && owner->registered && !pending ? &owner->keys : nullptr;
  }

  /// Half of the registrations take time, and some of those are refused in the end.
  std::shared_ptr<registration> expose(const_bytes memory) {
    const heap::charge ours(false);
    const registration* keys = registration_for(memory);
    if (keys == nullptr) return nullptr;
    auto own = std::make_shared<registration>();
    const auto finish = [own, key = keys->remote_key](bool refused) {
      if (!refused) own->remote_key = key;
      own->status = refused ? registration::state::refused : registration::state::ready;
    };
    if (world_->rng.one_in(2)) {
      finish(false);
    } else {
      own->status = registration::state::pending;
      world_->after(world_->rng.spread(10us, 100ms),
                    [this, finish] { finish(world_->rng.one_in(8)); });
    }
    return own;
  }

  bool fence() {
    if (traits().max_direct == 0 || world_->rng.one_in(4)) {
      finish_fence();
      return true;
    }
    state_ = state::fencing;
    // A late write has the best chance while a fence is slow.
    const bool is_slow = world_->rng.one_in(2);
    world_->after(is_slow ? longest_fence : world_->rng.spread(10us, longest_fence), [this] {
      owes_fenced_ = state_ == state::fencing;
      finish_fence();
      wake_host_();
    });
    return false;
  }

  /// Ends the fence now. Some of what was sent is already in the network, and goes on without us.
  void finish_fence() {
    const heap::charge ours(false);
    if (std::exchange(state_, state::fenced) == state::fenced) return;
    if (world_->rng.one_in(2)) flying_.resize(world_->rng.below(flying_.size() + 1));
    for (frame& each : flying_) {
      if (each.what == frame::kind::write) read_source(each);
    }
    if (!world_->injecting_faults || !world_->rng.one_in(3)) launch({.what = frame::kind::reset});
  }

  void forget_sink() noexcept {
    sink_ = nullptr;
    owes_fenced_ = false;
  }

  /// One pass of the host's loop.
  void poll() {
    if (std::exchange(owes_fenced_, false)) sink_->fenced();
    if (sink_ == nullptr) return;
    // A failure may overtake what has arrived, and so may a completion, or the other way round.
    if (broken_ && world_->rng.one_in(2)) inbox_.clear();
    while (state_ == state::open && !(inbox_.empty() && completions_.empty())) {
      if (completions_.empty() || (!inbox_.empty() && world_->rng.one_in(2))) {
        deliver();
      } else {
        --on_device_;
        sink_->completed(completions_.front());
        completions_.pop_front();
      }
    }
    if (state_ == state::open && broken_) sink_->failed({"it broke"});
    if (state_ == state::open && wants_room_ && unread_ < cable_->window) {
      wants_room_ = false;
      sink_->writable();
    }
  }

  static constexpr duration longest_fence = 10ms;

 private:
  enum class state : std::uint8_t { open, fencing, fenced };

  struct frame {
    enum class kind : std::uint8_t { pipe, write, read, completion, reset };

    kind what = kind::pipe;
    std::vector<std::byte> data{};
    direct_transfer transfer{};
    time_point due{};
  };

  /// When the last of `size` more bytes will have left.
  time_point transmit(std::size_t size) {
    const double rate = cable_->rate;
    tokens_spent_until_ =
        std::max(tokens_spent_until_, world_->now - time_for(cable_->burst, rate)) +
        time_for(size, rate);
    busy_until_ =
        std::max(busy_until_, world_->now) + time_for(size, std::max(rate, cable::burst_rate));
    return std::max(busy_until_, tokens_spent_until_);
  }

  void launch(frame next) {
    const heap::charge ours(false);
    const std::size_t size =
        next.what == frame::kind::write ? next.transfer.local.size() : next.data.size();
    next.due = transmit(size) + cable_->latency;
    if (cable_->jitter > duration::zero())
      next.due += duration(world_->rng.below(static_cast<std::uint64_t>(cable_->jitter.count())));
    if (world_->injecting_faults && world_->rng.one_in(cable_->loss)) {
      next.due += world_->rng.spread(1ms, 130ms);
      world_->count("frames lost and sent again");
    }
    flying_.push_back(std::move(next));
    if (!std::exchange(moving_, true)) world_->at(flying_.front().due, [this] { move(); });
  }

  void move() {
    while (!muted_ && !flying_.empty()) {
      const time_point due = std::max(flying_.front().due, cable_->stalled_until.at(side_));
      if (due > world_->now) return world_->at(due, [this] { move(); });
      frame next = std::move(flying_.front());
      flying_.pop_front();
      if (next.what == frame::kind::write) read_source(next);
      far_->arrive(std::move(next));
    }
    moving_ = false;
  }

  /// A device reads as late as it can.
  void read_source(frame& write) {
    if (!write.data.empty()) return;
    memory_->touch(write.transfer.local, false, "a device sent from");
    write.data.assign(write.transfer.local.begin(), write.transfer.local.end());
  }

  void arrive(frame next) {
    const direct_transfer& transfer = next.transfer;
    if (next.what == frame::kind::write && (state_ != state::open || far_->state_ != state::open))
      world_->count(state_ == state::fenced ? "late writes fenced out" : "late writes that landed");
    if (state_ == state::fenced) return;
    switch (next.what) {
      case frame::kind::pipe:
        if (!broken_) inbox_.push_back(std::move(next.data));
        return wake_host_();
      case frame::kind::write:
        land(next.data,
             memory_->reach(transfer.remote_key, transfer.remote_address, next.data.size()));
        if (transfer.cookie != nullptr)
          launch({.what = frame::kind::completion, .transfer = transfer});
        return;
      case frame::kind::read: {
        const bytes source =
            memory_->reach(transfer.remote_key, transfer.remote_address, transfer.local.size());
        memory_->touch(source, false, "a device read");
        world_->count("direct reads");
        return launch({frame::kind::completion, {source.begin(), source.end()}, transfer});
      }
      case frame::kind::completion:
        if (!next.data.empty()) land(next.data, transfer.local);
        completions_.push_back(transfer.cookie);
        return wake_host_();
      case frame::kind::reset: return report_failure();
    }
  }

  void land(const_bytes data, bytes target) {
    memory_->touch(target, true, "a device wrote to");
    copy_bytes(data, target.data());
  }

  void deliver() {
    const std::vector<std::byte> next = std::move(inbox_.front());
    inbox_.pop_front();
    far_->unread_ -= next.size();
    if (far_->wants_room_) far_->wake_host_();
    const_bytes rest = next;
    if (world_->rng.one_in(2)) {
      const bytes direct = sink_->landing();
      const std::size_t count = std::min(direct.size(), rest.size());
      if (count > 0 && state_ == state::open) {
        memory_->touch(direct, true, "a lane was told to fill");
        copy_bytes(rest.first(count), direct.data());
        rest = rest.subspan(count);
        sink_->landed(count);
      }
    }
    if (!rest.empty() && state_ == state::open) sink_->receive(rest);
  }

  stage* world_;
  user_memory* memory_;
  cable* cable_;
  std::size_t side_;
  std::function<void()> wake_host_;
  wire_end* far_ = nullptr;
  lane_sink* sink_ = nullptr;
  state state_ = state::open;
  bool owes_fenced_ = false;
  bool broken_ = false;

  std::vector<frame> held_;  // Until the next flush.
  std::deque<frame> flying_;
  time_point busy_until_;
  time_point tokens_spent_until_;
  bool moving_ = false;
  bool muted_ = false;
  std::size_t unread_ = 0;
  std::size_t count_sent_ = 0;
  bool wants_room_ = false;
  std::size_t on_device_ = 0;

  std::deque<std::vector<std::byte>> inbox_;
  std::deque<void*> completions_;
};

/// What an engine owns of a wire, which itself lasts for the whole run.
class simulated_lane final : public lane {
 public:
  explicit simulated_lane(wire_end& end) : end_(&end) {}

  ~simulated_lane() override {
    ensure(!end_->is_fencing(), "no pump blocks by destroying a lane whose fence is under way");
    await_fence();
  }

  lane_traits traits() const noexcept override { return end_->traits(); }
  void start(lane_sink& sink) noexcept override { end_->start(sink); }
  std::size_t send(std::span<const const_bytes> parts) noexcept override {
    return end_->send(parts);
  }
  void post(const direct_transfer& transfer) noexcept override { end_->post(transfer); }
  void flush() noexcept override { end_->flush(); }
  bool reaches_far_end() const noexcept override { return end_->reaches_far_end(); }
  bool fence() noexcept override { return end_->fence(); }

  const registration* registration_for(const_bytes memory, region_use /*use*/) noexcept override {
    return end_->registration_for(memory);
  }

  std::shared_ptr<registration> expose(bytes memory, access /*rights*/) noexcept override {
    return end_->expose(memory);
  }

  void await_fence() noexcept override {
    end_->finish_fence();
    end_->forget_sink();
  }

 private:
  wire_end* end_;
};

}  // namespace sim
