#pragma once

// Which ranges are lists of extents, and an untyped view of a list of extents or of buffers.

#include <cstddef>
#include <span>
#include <type_traits>

#include <usbrdma/memory/detail/buffer_list.hpp>
#include <usbrdma/memory/extent.hpp>
#include <usbrdma/protocol/request.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

template <class L>
concept extent_list = readable_buffer<L> && buffer_of<L, extent>;

/// The list that the user gave to an operation. It is read when the operation starts.
struct user_list {
  template <class L>
  static user_list of_extents(L& extents, std::size_t remote_count) noexcept {
    return {std::ranges::data(extents), std::ranges::size(extents), remote_count, nullptr};
  }

  template <class L>
  static user_list of_buffers(L& buffers) noexcept {
    const auto buffer_at = [](const void* entries, std::size_t index) {
      const auto& buffer = static_cast<const element_of<L&>*>(entries)[index];
      return unconst(std::as_bytes(span_of(buffer)));
    };
    return {std::ranges::data(buffers), std::ranges::size(buffers), 0, buffer_at};
  }

  const void* entries = nullptr;
  std::size_t count = 0;
  std::size_t remote_count = 0;  // The elements of the remote memory, for a list of extents.
  bytes (*buffer_at)(const void* entries, std::size_t index) = nullptr;  // For a list of buffers.
};

/// A receive or probe of elements of `T`, but for its tag.
template <class T>
request_params matching_params(request_params::kind what, bytes memory) noexcept {
  return {what, priority::normal, sizeof(T), code_of<T>, memory, {}};
}

template <class R>
request_params receive_params(R& target) noexcept {
  if constexpr (buffer_list<R&>) {
    return matching_params<listed_element<R&>>(request_params::kind::recv, {});
  } else {
    return matching_params<element_of<R&>>(request_params::kind::recv,
                                           std::as_writable_bytes(span_of(target)));
  }
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
