// The loops behind reductions, written once in the vector extensions of GCC and Clang and compiled
// for each instruction set. <immintrin.h> would add 45,000 lines to every program.
//
// Vectors travel by reference, since the calling convention for a 32-byte value depends on the
// instruction set.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>
#include <type_traits>

#include <usbrdma/memory/element.hpp>
#include <usbrdma/memory/half.hpp>

namespace usbrdma::detail {

enum class instruction_set { portable, avx2 };

inline instruction_set best_instruction_set() noexcept {
#ifdef __x86_64__
  // Not every compiler can ask for F16C by name, but no processor has FMA and AVX2 without it.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return instruction_set::avx2;
#endif
  return instruction_set::portable;
}

namespace kernels {

/// The type that arithmetic on `T` is done in.
template <class T>
using working = std::conditional_t<one_of<T, f16, bf16>, float, T>;

/// One register of numbers.
template <class Number, std::size_t Bytes>
struct pack {
  static constexpr std::size_t count = Bytes / sizeof(Number);
  using word =
      std::conditional_t<sizeof(Number) <= 2,
                         std::conditional_t<sizeof(Number) == 1, std::uint8_t, std::uint16_t>,
                         std::conditional_t<sizeof(Number) == 4, std::uint32_t, std::uint64_t>>;
  using numbers [[gnu::vector_size(Bytes)]] = Number;
  using words [[gnu::vector_size(Bytes)]] = word;
  using halves [[gnu::vector_size(Bytes / 2)]] = std::uint16_t;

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

struct divide_by {
  template <class Number, std::size_t Bytes>
  void operator()(pack<Number, Bytes>& a, const pack<Number, Bytes>& /*unused*/) const {
    a.value /= static_cast<Number>(divisor);
  }

  int divisor;
};

/// Processors differ in the sign and payload of the NaN that they produce, so all become one.
template <class Number, std::size_t Bytes>
void unify_nans(pack<Number, Bytes>& a) {
  // NOLINTNEXTLINE(misc-redundant-expression): only a NaN differs from itself.
  a.value = a.value == a.value ? a.value : std::numeric_limits<Number>::quiet_NaN();
}

template <class T, std::size_t Bytes>
void load(pack<T, Bytes>& to, const T* from) {
  std::memcpy(&to.value, from, Bytes);
}

template <class T, std::size_t Bytes>
void store(T* to, const pack<T, Bytes>& from) {
  std::memcpy(to, &from.value, Bytes);
}

template <std::size_t Bytes>
void load(pack<float, Bytes>& to, const bf16* from) {
  typename pack<float, Bytes>::halves narrow;
  std::memcpy(&narrow, from, sizeof narrow);
  to.value =
      decltype(to.value)(__builtin_convertvector(narrow, typename pack<float, Bytes>::words) << 16);
}

/// Rounds to nearest, ties to even. The one NaN that gets here survives that.
template <std::size_t Bytes>
void store(bf16* to, const pack<float, Bytes>& from) {
  const auto whole = typename pack<float, Bytes>::words(from.value);
  const auto rounded = (whole + 0x7fffU + ((whole >> 16) & 1U)) >> 16;
  const auto narrow = __builtin_convertvector(rounded, typename pack<float, Bytes>::halves);
  std::memcpy(static_cast<void*>(to), &narrow, sizeof narrow);
}

inline void load(pack<float, 16>& to, const f16* from) {
  to.value = pack<float, 16>::numbers{from[0], from[1], from[2], from[3]};
}

inline void store(f16* to, const pack<float, 16>& from) {
  for (int i = 0; i < 4; ++i) to[i] = f16(from.value[i]);
}

#ifdef __x86_64__
[[gnu::target("avx2,f16c")]] inline void load(pack<float, 32>& to, const f16* from) {
  pack<float, 32>::halves narrow;
  std::memcpy(&narrow, from, sizeof narrow);
  asm("vcvtph2ps {%1, %0|%0, %1}" : "=x"(to.value) : "x"(narrow));
}

[[gnu::target("avx2,f16c")]] inline void store(f16* to, const pack<float, 32>& from) {
  pack<float, 32>::halves narrow;
  asm("vcvtps2ph {$0, %1, %0|%0, %1, 0}" : "=x"(narrow) : "x"(from.value));
  std::memcpy(static_cast<void*>(to), &narrow, sizeof narrow);
}
#endif

template <std::size_t Bytes, class Operation, class T>
void step(Operation operation, T* out, const T* a, const T* b) {
  pack<working<T>, Bytes> left;
  pack<working<T>, Bytes> right;
  load(left, a);
  load(right, b);
  operation(left, right);
  if constexpr (!std::integral<T>) unify_nans(left);
  store(out, left);
}

template <std::size_t Bytes, class Operation, class T>
void sweep(Operation operation, std::span<T> span, const T* a, const T* b) {
  constexpr std::size_t width = pack<working<T>, Bytes>::count;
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

}  // namespace kernels
}  // namespace usbrdma::detail
