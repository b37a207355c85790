#pragma once

// The reductions of each element type, behind one interface.

#include <concepts>
#include <cstdint>
#include <span>

#include <usbrdma/group/reduce.hpp>
#include <usbrdma/memory/any_span.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

struct arithmetic {
  bool supports(reduce operation) const noexcept {
    if (operation == reduce::average) return divide != nullptr;
    return operation <= reduce::max || has_bits;
  }

  void (*combine)(reduce, bytes out, const_bytes one, const_bytes other) noexcept;
  void (*divide)(bytes, int count) noexcept;
  bool has_bits;
};

template <class T, class Byte>
std::span<T> as_elements(std::span<Byte> memory) noexcept {
  return {reinterpret_cast<T*>(memory.data()), memory.size() / sizeof(T)};
}

template <reducible T>
inline constexpr arithmetic arithmetic_of{
    [](reduce operation, bytes out, const_bytes one, const_bytes other) noexcept {
      combine(operation, as_elements<T>(out), as_elements<const T>(one),
              as_elements<const T>(other));
    },
    [](bytes data, int count) noexcept { divide(as_elements<T>(data), count); },
    std::integral<T>,
};

/// A template, so that only programs which use it compile it.
template <std::same_as<std::uint8_t> Byte>
inline constexpr arithmetic boolean_arithmetic{
    [](reduce operation, bytes out, const_bytes one, const_bytes other) noexcept {
      arithmetic_of<Byte>.combine(operation == reduce::sum ? reduce::max : operation, out, one,
                                  other);
    },
    nullptr,
    true,
};

/// Null if the elements of `buffer` have none.
template <class R>
const arithmetic* arithmetic_for(const R& buffer) {
  if constexpr (std::same_as<R, any_span>) {
    return buffer.visit([]<class T>(std::span<const T>) -> const arithmetic* {
      if constexpr (reducible<T>) return &arithmetic_of<T>;
      if constexpr (std::same_as<T, bool>) return &boolean_arithmetic<std::uint8_t>;
      return nullptr;
    });
  } else {
    return &arithmetic_of<element_of<R&>>;
  }
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
