#pragma once

// `verbs::batch`: work requests that a queue pair posts together.

#include <usbrdma/memory/region.hpp>
#include <usbrdma/verbs/detail/work_request.hpp>

namespace usbrdma::inline USBRDMA_ABI::verbs {

/// A list of requests for `queue_pair::post`, each as the queue pair's operation of the same name.
/// It holds either receives or other requests. It can be posted any number of times, and keeps its
/// storage when it is cleared.
///
/// It copies a list of buffers, but not their bytes. The batch, the buffers and the places for
/// results must last until the post ends, and changing the batch before that is an error.
class batch {
 public:
  batch() = default;
  batch(batch&&) noexcept = default;
  batch& operator=(batch&&) noexcept = default;
  ~batch() = default;

  std::size_t size() const noexcept { return state_.size(); }
  bool empty() const noexcept { return size() == 0; }
  void clear() { state_.clear(); }

  template <detail::readable_buffer R>
  void send(R&& data, std::optional<immediate> value = {}) {
    state_.add(detail::work_request::two_sided(detail::verb::send, data, value));
  }

  template <detail::receive_target R>
  void recv_any(R&& buffer, completion& result) {
    auto request = detail::work_request::two_sided(detail::verb::recv_any, buffer);
    request.received = &result;
    state_.add(request);
  }

  template <class T, detail::readable_buffer R>
    requires(detail::buffer_of<detail::sge_type<R>, T> && !std::is_const_v<T>)
  void write(R&& data, remote<T> target, std::optional<immediate> value = {}) {
    state_.add(detail::work_request::one_sided(detail::verb::write, data, target, value));
  }

  template <class T, detail::receive_target R>
    requires detail::buffer_of<detail::sge_type<R>, T>
  void read(R&& buffer, remote<T> source) {
    state_.add(detail::work_request::one_sided(detail::verb::read, buffer, source));
  }

  void fetch_add(remote<std::uint64_t> target, std::uint64_t addend, std::uint64_t& old_value) {
    add_atomic(detail::work_request::atomic(detail::verb::fetch_add, target, addend), old_value);
  }

  void compare_swap(remote<std::uint64_t> target, std::uint64_t expected, std::uint64_t desired,
                    std::uint64_t& old_value) {
    add_atomic(detail::work_request::atomic(detail::verb::compare_swap, target, expected, desired),
               old_value);
  }

 private:
  friend detail::internal;

  void add_atomic(detail::work_request request, std::uint64_t& old_value) {
    request.memory = detail::local_buffers::of(std::span(&old_value, 1));
    state_.add(request);
  }

  detail::work_list state_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::verbs
