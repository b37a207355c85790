#pragma once

// Registrations of the user's memory. Making or ending one takes time in proportion to its size, so
// for large memory that happens in the blocking pool.

#include <deque>
#include <memory>
#include <mutex>

#include <usbrdma/io/detail/loop/offload.hpp>
#include <usbrdma/verbs/detail/protection_domain.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Registering this much takes about as long as staging it once.
inline constexpr std::size_t largest_registration_on_loop = std::size_t{1} << 20;

struct registration_request {
  std::shared_ptr<const protection_domain> domain;
  const_bytes memory;
  unsigned flags = 0;
  /// The dma-buf that the memory lies in, if any.
  std::shared_ptr<const dma_buf> buffer;

  verbs_handle<ibv_mr> perform() const { return domain->pin(memory, flags, buffer.get()); }
};

inline void announce_staging(const std::exception& refusal) {
  announce("copying through a small pool, because of ", refusal.what());
}

class verbs_registration final : public registration {
 public:
  /// Registers the memory before it returns. Throws if the device refuses.
  explicit verbs_registration(const registration_request& request) : domain_(request.domain) {
    adopt(request.perform());
  }

  /// Has `loop` register the memory in the background. A refusal is logged as a warning.
  verbs_registration(event_loop& loop, const registration_request& request)
      : domain_(request.domain), requester_(std::make_shared<requester>()) {
    status = state::pending;
    requester_->waiting = this;
    loop.service<registration_queue>().submit({request, requester_});
  }

  /// Does not wait for a registration that is under way. That is safe, because its keys are never
  /// given out.
  ~verbs_registration() override {
    if (!requester_) return;
    const std::lock_guard lock(requester_->mutex);
    requester_->waiting = nullptr;
  }

  /// Valid once it is ready.
  ibv_mr* native() const noexcept { return memory_.get(); }

 private:
  struct requester {
    std::mutex mutex;
    verbs_registration* waiting = nullptr;
  };

  /// Makes a loop's registrations one at a time, so that they never occupy the whole blocking pool.
  class registration_queue {
   public:
    struct job {
      registration_request request;
      std::shared_ptr<requester> from;
    };

    explicit registration_queue(event_loop& loop) : loop_(&loop) {}

    void submit(job next) {
      jobs_.push_back(std::move(next));
      if (jobs_.size() == 1) start_first();
    }

   private:
    void start_first() {
      const auto work = [first = &jobs_.front()]() noexcept { perform(std::move(*first)); };
      offloaded_call<>::start(*loop_, work, [this] {
        jobs_.pop_front();
        if (!jobs_.empty()) start_first();
      });
    }

    // The job may hold the last reference to the device. Closing that blocks, so it is taken by
    // value and dropped on this thread.
    static void perform(job taken) noexcept {
      std::unique_lock lock(taken.from->mutex);
      if (taken.from->waiting == nullptr) return;
      lock.unlock();
      verbs_handle<ibv_mr> made;
      std::optional<error> refusal;
      try {
        made = taken.request.perform();
      } catch (const error& failure) {
        refusal = failure;
      }
      lock.lock();
      verbs_registration* waiting = taken.from->waiting;
      if (waiting != nullptr) waiting->adopt(std::move(made));
      lock.unlock();
      if (waiting != nullptr && refusal) announce_staging(*refusal);
    }

    event_loop* loop_;
    std::deque<job> jobs_;  // The first belongs to the blocking pool.
  };

  void adopt(verbs_handle<ibv_mr> made) noexcept {
    memory_ = std::move(made);
    if (memory_) {
      local_key = memory_->lkey;
      remote_key = memory_->rkey;
    }
    status = memory_ ? state::ready : state::refused;
  }

  std::shared_ptr<const protection_domain> domain_;
  verbs_handle<ibv_mr> memory_;
  std::shared_ptr<requester> requester_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
