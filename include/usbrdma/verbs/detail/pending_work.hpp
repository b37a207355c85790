#pragma once

// The awaiter of a `verbs::queue_pair`'s operation. Its bodies come with verbs/queue_pair.hpp.

#include <array>
#include <memory>
#include <optional>

#include <usbrdma/core/detail/compilation.hpp>
#include <usbrdma/core/detail/waiter.hpp>
#include <usbrdma/memory/detail/registry.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class pinned_buffer;
class work_queues;

enum class verb : std::uint8_t { send, recv, write, read };

inline const char* name_of(verb what) {
  constexpr std::array names{"send", "recv", "write", "read"};
  return names.at(static_cast<std::size_t>(what));
}

struct work_request {
  std::shared_ptr<work_queues> queues;
  verb what = verb::send;
  bytes memory;
  std::size_t element_size = 1;
  std::uint64_t remote_address = 0;
  std::uint64_t remote_key = 0;
  /// The elements that the remote memory holds.
  std::size_t remote_count = 0;
};

/// One operation, from its await until the device has let go of its memory.
class pending_work : public waiter, public list_node<pending_work> {
 public:
  using request = work_request;

  explicit pending_work(work_request what) : request_(std::move(what)) {}

 protected:
  ~pending_work() = default;

  /// The count of elements moved.
  std::size_t outcome() const {
    if (skipped()) throw cancellation(name_of(request_.what));
    if (failure_) throw error(*failure_);
    if (moved_ % request_.element_size == 0) return moved_ / request_.element_size;
    throw error(errc::type_mismatch, concat("recv: a message of ", moved_, " bytes is not made of ",
                                            request_.element_size, "-byte elements"));
  }

 private:
  friend work_queues;

  USBRDMA_DECL void start() final;
  USBRDMA_DECL void on_cancel() noexcept final;

  bool unfinished() const noexcept { return list_node<pending_work>::linked(); }

  bool fills_memory() const noexcept {
    return request_.what == verb::recv || request_.what == verb::read;
  }

  work_request request_;
  pinned_buffer* stage_ = nullptr;
  std::unique_ptr<registration> own_keys_;
  const_bytes posted_;  // The memory that the device was given.
  std::uint32_t local_key_ = 0;
  std::size_t moved_ = 0;
  std::optional<error> failure_;
};

template <class Result>
class work_awaiter final : public pending_work {
 public:
  using pending_work::pending_work;

  Result await_resume() const { return static_cast<Result>(outcome()); }
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
