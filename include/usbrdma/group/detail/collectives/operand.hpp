#pragma once

// What a collective takes as `in` or `out`: one buffer, or a list with a block for each rank. A
// buffer is typed or an `any_span`.

#include <concepts>
#include <cstddef>
#include <type_traits>

#include <usbrdma/group/reduce.hpp>
#include <usbrdma/memory/any_span.hpp>
#include <usbrdma/memory/detail/buffer_list.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

template <class R>
concept is_any_span = std::same_as<std::remove_cvref_t<R>, any_span>;

template <class L>
concept list_operand = buffer_list<L> || (readable_buffer<L> && is_any_span<element_of<L>>);

template <class R>
concept whole_operand = is_any_span<R> || (readable_buffer<R> && !list_operand<R>);

template <class R>
concept operand = whole_operand<R> || list_operand<R>;

template <operand R>
consteval auto find_element() {
  if constexpr (is_any_span<R>) {
    return std::type_identity<any_span>();
  } else if constexpr (list_operand<R>) {
    return find_element<std::remove_const_t<element_of<R>>>();
  } else {
    return std::type_identity<element_of<R>>();
  }
}

/// With its constness. It is `any_span` where it is chosen at run time.
template <operand R>
using operand_element = decltype(find_element<R>())::type;

template <class R>
concept output = operand<R> && !std::is_const_v<operand_element<R>>;

template <class R>
concept whole_output = whole_operand<R> && output<R>;

template <class R>
concept reducible_output = whole_output<R> && (is_any_span<R> || reducible<element_of<R>>);

template <class In, class Out>
concept input_for =
    operand<In> && std::same_as<std::remove_const_t<operand_element<In>>, operand_element<Out>>;

struct erased_buffer {
  template <whole_operand R>
  static erased_buffer of(R&& buffer) {
    if constexpr (is_any_span<R>) {
      const auto code = []<class T>(std::span<const T>) { return code_of<T>; };
      return {unconst(buffer.bytes()), buffer.visit(code), buffer.size(), buffer.is_writable()};
    } else {
      const std::span elements = span_of(buffer);
      return {unconst(std::as_bytes(elements)), code_of<element_of<R>>, elements.size(), true};
    }
  }

  bytes memory;
  type_code type;
  std::size_t count;
  bool is_writable;  ///< True of a typed buffer, where the compiler checks it.
};

/// Refers to the caller's list.
class erased_list {
 public:
  erased_list() = default;

  template <class Entry>
  explicit erased_list(std::span<Entry> entries)
      : entries_(entries.data()), size_(entries.size()), at_([](const void* first, int index) {
          return erased_buffer::of(static_cast<const Entry*>(first)[index]);
        }) {}

  /// False if the operand is no list.
  explicit operator bool() const noexcept { return at_ != nullptr; }
  std::size_t size() const noexcept { return size_; }
  erased_buffer operator[](int index) const { return at_(entries_, index); }

 private:
  const void* entries_ = nullptr;
  std::size_t size_ = 0;
  erased_buffer (*at_)(const void*, int) = nullptr;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
