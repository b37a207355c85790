#pragma once

// The awaiter of a `verbs::queue_pair`'s operation. Its bodies come with verbs/queue_pair.hpp.

#include <memory>
#include <optional>

#include <usbrdma/core/detail/compilation.hpp>
#include <usbrdma/core/detail/waiter.hpp>
#include <usbrdma/verbs/detail/work_request.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class work_queues;

/// One request, or else a batch.
struct work_params {
  std::shared_ptr<work_queues> queues;
  work_request single;
  work_list* batch = nullptr;
};

/// One operation, from its await until the device has let go of its memory.
class pending_work : public waiter, public list_node<pending_work> {
 public:
  using request = work_params;

  explicit pending_work(work_params what) : params_(std::move(what)) {
    work_request& single = params_.single;
    single.received = &received_;
    if (single.is_atomic()) single.memory = local_buffers::of(std::span(&old_value_, 1));
  }

 protected:
  ~pending_work() = default;

  template <class Result>
  Result outcome() const {
    if (skipped()) throw cancellation(name());
    if (failure_) throw error(*failure_);
    if constexpr (std::is_same_v<Result, verbs::completion>) {
      return received_;
    } else if constexpr (!std::is_void_v<Result>) {
      return params_.single.is_atomic() ? old_value_ : received_.size;
    }
  }

 private:
  friend work_queues;

  USBRDMA_DECL void start() final;
  USBRDMA_DECL void on_cancel() noexcept final;

  bool unfinished() const noexcept { return list_node<pending_work>::linked(); }
  bool is_batch() const noexcept { return params_.batch != nullptr; }
  const char* name() const { return is_batch() ? "post" : name_of(params_.single.what); }
  std::size_t size() const noexcept { return is_batch() ? params_.batch->size() : 1; }

  work_request at(std::size_t index) const noexcept {
    return is_batch() ? (*params_.batch)[index] : params_.single;
  }

  work_params params_;
  std::size_t next_ = 0;         // The first request that is not yet posted.
  std::size_t outstanding_ = 0;  // The requests that the device holds.
  verbs::completion received_;
  std::uint64_t old_value_ = 0;
  std::optional<error> failure_;
};

template <class Result>
class work_awaiter final : public pending_work {
 public:
  using pending_work::pending_work;

  Result await_resume() const { return outcome<Result>(); }
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
