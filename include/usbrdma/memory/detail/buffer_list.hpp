#pragma once

// Which ranges are lists of buffers.

#include <type_traits>

#include <usbrdma/memory/element.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A view, such as a span. Containers are refused: whoever sends a vector of strings expects their
/// lengths to travel too.
template <class B>
concept listed_buffer = readable_buffer<std::remove_const_t<B>>;

template <class L>
concept buffer_list =
    is_contiguous_range<L> && is_named_or_a_view<L> && listed_buffer<element_of<L>>;

template <buffer_list L>
using listed_element = element_of<element_of<L>>;

template <class R>
concept receive_target = (writable_buffer<R> && !buffer_list<R>) ||
                         (buffer_list<R> && !std::is_const_v<listed_element<R>>);

}  // namespace usbrdma::inline USBRDMA_ABI::detail
