#pragma once

// The reduction operations, and their element-wise arithmetic.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include <usbrdma/core/detail/assert.hpp>
#include <usbrdma/group/detail/collectives/kernels.hpp>
#include <usbrdma/memory/element.hpp>

namespace usbrdma::inline USBRDMA_ABI {

/// How a collective joins the elements of its ranks.
///
/// Integers wrap, and their average rounds towards zero. A NaN in any operand gives a NaN, in `min`
/// and `max` too, where -0 is less than +0. The average is the sum, in the element type, divided
/// by the number of ranks. The bitwise operations are for integers and `data_type::boolean`, whose
/// sum is a logical or, and which has no average.
enum class reduce : std::uint8_t { sum, average, product, min, max, bit_and, bit_or, bit_xor };

namespace detail {

template <class T>
concept reducible = one_of<T, float, double, f16, bf16> ||
                    (std::integral<T> && !std::same_as<T, bool> && sizeof(T) <= 8);

/// `out[i] = a[i] op b[i]`, where `average` adds. `out` may be `a` or `b`, but must not overlap
/// them otherwise. The bits depend neither on the instruction set nor on the order of `a` and `b`.
template <reducible T>
void combine(reduce operation, std::span<T> out, std::type_identity_t<std::span<const T>> a,
             std::type_identity_t<std::span<const T>> b,
             instruction_set set = best_instruction_set()) noexcept {
  ensure(a.size() == out.size() && b.size() == out.size(), "combined spans have one length");
  switch (operation) {
    case reduce::sum:
    case reduce::average: return kernels::run(set, kernels::add{}, out, a.data(), b.data());
    case reduce::product: return kernels::run(set, kernels::multiply{}, out, a.data(), b.data());
    case reduce::min: return kernels::run(set, kernels::least{}, out, a.data(), b.data());
    case reduce::max: return kernels::run(set, kernels::greatest{}, out, a.data(), b.data());
    case reduce::bit_and:
      if constexpr (std::integral<T>)
        return kernels::run_on_bytes(set, kernels::bit_and{}, out, a, b);
      break;
    case reduce::bit_or:
      if constexpr (std::integral<T>)
        return kernels::run_on_bytes(set, kernels::bit_or{}, out, a, b);
      break;
    case reduce::bit_xor:
      if constexpr (std::integral<T>)
        return kernels::run_on_bytes(set, kernels::bit_xor{}, out, a, b);
      break;
  }
  panic("not an operation of this element type");
}

/// Turns sums over `count` ranks into averages.
template <reducible T>
void divide(std::span<T> data, int count, instruction_set set = best_instruction_set()) noexcept {
  ensure(count > 0, "an average is over at least one rank");
  if constexpr (std::integral<T>) {
    using wide = std::common_type_t<T, int>;
    for (T& value : data) value = static_cast<T>(value / static_cast<wide>(count));
  } else {
    kernels::run(set, kernels::divide_by{count}, data, data.data(), data.data());
  }
}

}  // namespace detail
}  // namespace usbrdma::inline USBRDMA_ABI
