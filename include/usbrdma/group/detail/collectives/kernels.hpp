#pragma once

// The loops behind reductions, written once in the vector extensions of GCC and Clang and compiled
// for each instruction set. <immintrin.h> would add 45,000 lines to every program.
//
// Vectors travel by reference, since the calling convention for a 32-byte value depends on the
// instruction set.

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>
#include <type_traits>

#include <usbrdma/memory/element.hpp>
#include <usbrdma/memory/half.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

enum class instruction_set { portable, avx2 };

inline instruction_set best_instruction_set() noexcept {
#ifdef __x86_64__
  // Not every compiler can ask for F16C by name, but no processor has FMA and AVX2 without it.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return instruction_set::avx2;
#endif
  return instruction_set::portable;
}

namespace kernels {

/// One register of numbers.
template <class Number, std::size_t Bytes>
struct pack {
  using word =
      std::conditional_t<sizeof(Number) <= 2,
                         std::conditional_t<sizeof(Number) == 1, std::uint8_t, std::uint16_t>,
                         std::conditional_t<sizeof(Number) == 4, std::uint32_t, std::uint64_t>>;
  using numbers [[gnu::vector_size(Bytes)]] = Number;
  using words [[gnu::vector_size(Bytes)]] = word;

  numbers value;
};

struct add {
  template <class Number, std::size_t Bytes>
  void operator()(pack<Number, Bytes>& a, const pack<Number, Bytes>& b) const {
    using words = pack<Number, Bytes>::words;
    if constexpr (std::integral<Number>) {
      a.value = decltype(a.value)(words(a.value) + words(b.value));
    } else {
      a.value += b.value;
    }
  }
};

struct multiply {
  template <class Number, std::size_t Bytes>
  void operator()(pack<Number, Bytes>& a, const pack<Number, Bytes>& b) const {
    using words = pack<Number, Bytes>::words;
    if constexpr (std::integral<Number>) {
      a.value = decltype(a.value)(words(a.value) * words(b.value));
    } else {
      a.value *= b.value;
    }
  }
};

struct least {
  template <class Number, std::size_t Bytes>
  void operator()(pack<Number, Bytes>& a, const pack<Number, Bytes>& b) const {
    using words = pack<Number, Bytes>::words;
    const auto one_way = a.value < b.value ? a.value : b.value;
    if constexpr (std::integral<Number>) {
      a.value = one_way;
    } else {
      // The two differ only for a NaN or for zeros of both signs, and the union of their bits is
      // then a NaN or -0.
      const auto other_way = b.value < a.value ? b.value : a.value;
      a.value = decltype(a.value)(words(one_way) | words(other_way));
    }
  }
};

struct greatest {
  template <class Number, std::size_t Bytes>
  void operator()(pack<Number, Bytes>& a, const pack<Number, Bytes>& b) const {
    if constexpr (std::integral<Number>) {
      a.value = a.value > b.value ? a.value : b.value;
    } else {
      a.value = -a.value;
      least{}(a, pack<Number, Bytes>{-b.value});
      a.value = -a.value;
    }
  }
};

struct bit_and {
  template <class Pack>
  void operator()(Pack& a, const Pack& b) const {
    a.value &= b.value;
  }
};

struct bit_or {
  template <class Pack>
  void operator()(Pack& a, const Pack& b) const {
    a.value |= b.value;
  }
};

struct bit_xor {
  template <class Pack>
  void operator()(Pack& a, const Pack& b) const {
    a.value ^= b.value;
  }
};

struct divide_by {
  template <class Number, std::size_t Bytes>
  void operator()(pack<Number, Bytes>& a, const pack<Number, Bytes>& /*unused*/) const {
    a.value /= static_cast<Number>(divisor);
  }

  int divisor;
};

template <class Operation, class Number, std::size_t Bytes>
void apply(Operation operation, pack<Number, Bytes>& a, const pack<Number, Bytes>& b) {
  operation(a, b);
  if constexpr (!std::integral<Number>) {
    // Processors differ in the sign and payload of the NaN that they produce, so every NaN is
    // replaced by the same quiet NaN.
    // NOLINTNEXTLINE(misc-redundant-expression): only a NaN differs from itself.
    a.value = a.value == a.value ? a.value : std::numeric_limits<Number>::quiet_NaN();
  }
}

/// One register of 16-bit numbers, as two of floats. `widen` may reorder the elements, and `narrow`
/// restores their order. `narrow` rounds to nearest, ties to even, and the only NaN that it gets is
/// the quiet NaN from `apply`.
template <std::size_t Bytes>
struct widened {
  pack<float, Bytes> low;
  pack<float, Bytes> high;
};

template <std::size_t Bytes>
void widen(widened<Bytes>& to, const bf16* from) {
  typename pack<float, Bytes>::words pairs;
  std::memcpy(&pairs, from, Bytes);
  to.low.value = decltype(to.low.value)(pairs << 16);
  to.high.value = decltype(to.high.value)(pairs & 0xffff'0000U);
}

template <std::size_t Bytes>
void narrow(bf16* to, const widened<Bytes>& from) {
  using words = pack<float, Bytes>::words;
  auto low = words(from.low.value);
  auto high = words(from.high.value);
  low += 0x7fffU + ((low >> 16) & 1U);
  high += 0x7fffU + ((high >> 16) & 1U);
  const words pairs = (low >> 16) | (high & 0xffff'0000U);
  std::memcpy(static_cast<void*>(to), &pairs, Bytes);
}

// The conversions of `f16`, four at a time and without branches.
using floats4 = pack<float, 16>::numbers;
using words4 = pack<float, 16>::words;
using ints4 = pack<std::int32_t, 16>::numbers;

inline floats4 from_f16(words4 half) {
  const auto magnitude = ints4(half & 0x7fffU);
  const ints4 normal = ((magnitude << 13) + 0x3800'0000) | ((magnitude >= 0x7c00) & 0x7f80'0000);
  const auto subnormal = ints4(__builtin_convertvector(magnitude, floats4) * 0x1p-24F);
  return floats4(words4(magnitude < 0x400 ? subnormal : normal) | ((half & 0x8000U) << 16));
}

inline words4 to_f16(floats4 value) {
  const auto magnitude = ints4(words4(value) & 0x7fff'ffffU);
  const ints4 subnormal = ints4(floats4(magnitude) + 0.5F) - 0x3f00'0000;
  const ints4 normal = (magnitude - 0x3800'0000 + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  const ints4 beyond = 0x7c00 | ((magnitude > 0x7f80'0000) & 0x200);
  const ints4 finite = magnitude < 0x3880'0000 ? subnormal : normal;
  return words4(magnitude < 0x4780'0000 ? finite : beyond) | ((words4(value) >> 16) & 0x8000U);
}

inline void widen(widened<16>& to, const f16* from) {
  words4 pairs;
  std::memcpy(&pairs, from, sizeof pairs);
  to.low.value = from_f16(pairs);
  to.high.value = from_f16(pairs >> 16);
}

inline void narrow(f16* to, const widened<16>& from) {
  const words4 pairs = to_f16(from.low.value) | (to_f16(from.high.value) << 16);
  std::memcpy(static_cast<void*>(to), &pairs, sizeof pairs);
}

#ifdef __x86_64__
[[gnu::target("avx2,f16c")]] inline void widen(widened<32>& to, const f16* from) {
  words4 low;
  words4 high;
  std::memcpy(&low, from, sizeof low);
  std::memcpy(&high, from + 8, sizeof high);
  asm("vcvtph2ps {%1, %0|%0, %1}" : "=x"(to.low.value) : "x"(low));
  asm("vcvtph2ps {%1, %0|%0, %1}" : "=x"(to.high.value) : "x"(high));
}

[[gnu::target("avx2,f16c")]] inline void narrow(f16* to, const widened<32>& from) {
  words4 low;
  words4 high;
  asm("vcvtps2ph {$0, %1, %0|%0, %1, 0}" : "=x"(low) : "x"(from.low.value));
  asm("vcvtps2ph {$0, %1, %0|%0, %1, 0}" : "=x"(high) : "x"(from.high.value));
  std::memcpy(static_cast<void*>(to), &low, sizeof low);
  std::memcpy(static_cast<void*>(to + 8), &high, sizeof high);
}
#endif

/// Combines `Bytes` of each operand.
template <std::size_t Bytes, class Operation, class T>
void step(Operation operation, T* out, const T* a, const T* b) {
  if constexpr (one_of<T, f16, bf16>) {
    widened<Bytes> left;
    widened<Bytes> right;
    widen(left, a);
    widen(right, b);
    apply(operation, left.low, right.low);
    apply(operation, left.high, right.high);
    narrow(out, left);
  } else {
    pack<T, Bytes> left;
    pack<T, Bytes> right;
    std::memcpy(&left.value, a, Bytes);
    std::memcpy(&right.value, b, Bytes);
    apply(operation, left, right);
    std::memcpy(out, &left.value, Bytes);
  }
}

template <std::size_t Bytes, class Operation, class T>
void sweep(Operation operation, std::span<T> span, const T* a, const T* b) {
  constexpr std::size_t width = Bytes / sizeof(T);
  T* const out = span.data();
  const std::size_t whole = span.size() - span.size() % width;
  for (std::size_t i = 0; i < whole; i += width) step<Bytes>(operation, out + i, a + i, b + i);

  // The tail is padded to a register, so that no second form of the arithmetic exists.
  const std::size_t tail = (span.size() - whole) * sizeof(T);
  if (tail == 0) return;
  T left[width]{};
  T right[width]{};
  std::memcpy(left, a + whole, tail);
  std::memcpy(right, b + whole, tail);
  step<Bytes>(operation, left, left, right);
  std::memcpy(out + whole, left, tail);
}

#ifdef __x86_64__
template <class Operation, class T>
[[gnu::target("avx2,f16c"), gnu::flatten]] void sweep_avx2(Operation operation, std::span<T> out,
                                                           const T* a, const T* b) {
  sweep<32>(operation, out, a, b);
}
#endif

template <class Operation, class T>
void run([[maybe_unused]] instruction_set set, Operation operation, std::span<T> out, const T* a,
         const T* b) {
#ifdef __x86_64__
  if (set == instruction_set::avx2) return sweep_avx2(operation, out, a, b);
#endif
  sweep<16>(operation, out, a, b);
}

/// For a bitwise operation, of which one copy then serves every integer type.
template <class Operation, class T>
void run_on_bytes(instruction_set set, Operation operation, std::span<T> out, std::span<const T> a,
                  std::span<const T> b) {
  using byte = unsigned char;
  run(set, operation, std::span(reinterpret_cast<byte*>(out.data()), out.size_bytes()),
      reinterpret_cast<const byte*>(a.data()), reinterpret_cast<const byte*>(b.data()));
}

}  // namespace kernels
}  // namespace usbrdma::inline USBRDMA_ABI::detail
