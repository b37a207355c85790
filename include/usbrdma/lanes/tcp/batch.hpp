#pragma once

// Lets many TCP lanes of one loop share the system calls for their small sends and receives.

#include <algorithm>
#include <array>
#include <span>

#include <usbrdma/io/detail/loop/socket_batch.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// What the TCP lanes of a loop share. Up to eight lanes are polled directly, which is quickest for
/// a few. While that many are, the others wait for readiness, and are read here in batches.
class tcp_batch final : source {
 public:
  class reader : public list_node<reader> {
   public:
    virtual int socket() const noexcept = 0;

    /// A receive has ended. Its bytes are at the start of `call.buffer` until this returns.
    virtual void on_read(const socket_call& call) noexcept = 0;

   protected:
    ~reader() = default;
  };

  explicit tcp_batch(event_loop& loop)
      : loop_(&loop),
        calls_(&loop.service<socket_batch>()),
        can_batch_(loop.kernel().batches_socket_calls()) {}

  ~tcp_batch() { loop_->deactivate(*this); }

  /// The buffer for received bytes whose destination is not yet known. The engine copies them out
  /// at once, so all the lanes share one.
  bytes staging() noexcept { return staging_; }

  /// Whether a lane that is not polled directly should use batches, rather than start to be.
  bool is_crowded() const noexcept { return can_batch_ && direct_lanes_ >= most_direct_lanes; }
  void add_direct_lane() noexcept { ++direct_lanes_; }
  void remove_direct_lane() noexcept { --direct_lanes_; }

  /// Reads from `lane` when the loop next polls its sources.
  void read(reader& lane) noexcept {
    if (!lane.linked()) waiting_.push_back(lane);
    loop_->activate(*this);
  }

  /// `lane` gets no `on_read`, not even for a receive that has been made.
  void forget(reader& lane) noexcept {
    if (lane.linked()) waiting_.erase(lane);
    std::ranges::replace(reading_, &lane, static_cast<reader*>(nullptr));
  }

  /// Makes `call` in the loop's next flush, or now if it fills a batch.
  void send(batched_call& call) noexcept {
    calls_->add(call);
    if (++sends_ % socket_batch::largest == 0) calls_->flush();
  }

  void withdraw(batched_call& call) noexcept { calls_->withdraw(call); }

 private:
  static constexpr std::size_t most_direct_lanes = 8;
  static constexpr std::size_t slice = 4096;

  // Every lane that is ready is read in this pass, so that no timer takes it for silent.
  bool poll() noexcept override {
    while (!waiting_.empty()) read_some();
    loop_->deactivate(*this);
    return true;
  }

  bool arm() noexcept override { return waiting_.empty(); }

  void read_some() noexcept {
    std::array<socket_call*, socket_batch::largest> batch;  // NOLINT(*-member-init)
    std::size_t count = 0;
    for (; count < batch.size() && !waiting_.empty(); ++count) {
      reading_[count] = waiting_.pop_front();
      receives_[count].descriptor = reading_[count]->socket();
      receives_[count].buffer = staging().subspan(count * slice, slice);
      batch[count] = &receives_[count];
    }
    calls_->perform({batch.data(), count});
    // What one lane delivers may fence another.
    for (std::size_t i = 0; i < count; ++i) {
      if (reader* lane = std::exchange(reading_[i], nullptr)) lane->on_read(receives_[i]);
    }
  }

  event_loop* loop_;
  socket_batch* calls_;
  bool can_batch_;
  std::size_t direct_lanes_ = 0;
  std::size_t sends_ = 0;
  list<reader, reader> waiting_;
  std::array<reader*, socket_batch::largest> reading_{};
  std::array<socket_call, socket_batch::largest> receives_;
  std::array<std::byte, socket_batch::largest * slice> staging_{};
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
