#pragma once

// One rank's call of a collective, with its element type erased.

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>

#include <usbrdma/core/detail/functional.hpp>
#include <usbrdma/group/reduce.hpp>
#include <usbrdma/memory/element.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

enum class collective : std::uint8_t {
  barrier,
  all_reduce,
  reduce_scatter,
  all_gather,
  broadcast,
  all_to_all,
  split,
};

/// What all ranks must agree on. It is sent as it is.
struct signature {
  bool operator==(const signature&) const = default;

  collective kind = collective::barrier;
  reduce operation = reduce::sum;
  std::uint16_t refused = 0;  ///< Not zero if the arguments are wrong in themselves.
  std::int32_t root = 0;
  std::uint64_t type = 0;
  std::uint64_t count = 0;  ///< Of the input.
};

static_assert(std::has_unique_object_representations_v<signature>);

inline std::string_view name_of(collective kind) {
  constexpr std::array names{"barrier",   "all_reduce", "reduce_scatter", "all_gather",
                             "broadcast", "all_to_all", "split"};
  const auto index = static_cast<std::size_t>(kind);
  return index < names.size() ? names.at(index) : "an unknown collective";
}

inline std::string_view name_of(reduce operation) {
  constexpr std::array names{"sum", "average", "product", "min", "max"};
  const auto index = static_cast<std::size_t>(operation);
  return index < names.size() ? names.at(index) : "unknown";
}

/// "all_reduce (sum) of 1024 float32".
inline std::string describe(const signature& call) {
  using enum collective;
  std::string text(name_of(call.kind));
  if (call.refused != 0) return text + " with invalid arguments";
  if (call.kind == barrier || call.kind == split) return text;
  if (call.kind == all_reduce || call.kind == reduce_scatter) {
    text += concat(" (", name_of(call.operation), ")");
  }
  text += concat(" of ", call.count, " ", type_code(call.type).name());
  return call.kind == broadcast ? concat(text, " from rank ", call.root) : text;
}

/// The kernels of one element type.
struct arithmetic {
  void (*combine)(reduce, bytes out, const_bytes one, const_bytes other) noexcept;
  void (*divide)(bytes, int count) noexcept;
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
};

/// The `index`th of `count` equal blocks.
template <class Byte>
std::span<Byte> block_of(std::span<Byte> memory, int index, int count) noexcept {
  const std::size_t size = memory.size() / static_cast<std::size_t>(count);
  return memory.subspan(static_cast<std::size_t>(index) * size, size);
}

/// The `index`th of `count` nearly equal shares.
template <class Byte>
std::span<Byte> share_of(std::span<Byte> memory, std::size_t index, std::size_t count) noexcept {
  constexpr std::size_t grain = 128;  // A multiple of every element that can be reduced.
  const std::size_t size = (memory.size() + (count * grain) - 1) / (count * grain) * grain;
  const std::size_t start = std::min(index * size, memory.size());
  return memory.subspan(start, std::min(size, memory.size() - start));
}

inline void copy_whole(bytes to, const_bytes from) noexcept {
  ensure(to.size() == from.size(), "a copy fills its target");
  if (!from.empty() && to.data() != from.data()) std::memcpy(to.data(), from.data(), from.size());
}

struct call {
  template <class T>
  static call of(collective kind, std::type_identity_t<std::span<const T>> in,
                 std::span<T> out) noexcept {
    return {{.kind = kind, .type = code_of<T>.bits(), .count = in.size()},
            std::as_bytes(in),
            std::as_writable_bytes(out)};
  }

  template <reducible T>
  static call of(collective kind, std::type_identity_t<std::span<const T>> in, std::span<T> out,
                 reduce operation) noexcept {
    call made = of(kind, in, out);
    made.what.operation = operation;
    made.kernels = &arithmetic_of<T>;
    return made;
  }

  void combine(bytes result, const_bytes one, const_bytes other) const noexcept {
    kernels->combine(what.operation, result, one, other);
  }

  /// Finishes a reduction over all `ranks`: an average is divided by their number.
  void complete(bytes result, int ranks) const noexcept {
    if (what.operation == reduce::average) kernels->divide(result, ranks);
  }

  /// What is wrong with the arguments, or null.
  const char* argument_error(int rank, int ranks) const noexcept {
    const auto count = static_cast<std::size_t>(ranks);
    if (what.operation > reduce::max) return "the operation is not a value of usbrdma::reduce";
    if (what.root < 0 || what.root >= ranks) return "the root is not a rank of the group";
    if (what.kind == collective::reduce_scatter) {
      if (in.size() != out.size() * count) return "`in` must hold one `out` for each rank";
      if (overlaps() && out.data() != block_of(in, rank, ranks).data()) {
        return "`out` may overlap `in` only by being this rank's block of it";
      }
    } else if (what.kind == collective::all_gather) {
      if (out.size() != in.size() * count) return "`out` must hold one `in` for each rank";
      if (overlaps() && in.data() != block_of(out, rank, ranks).data()) {
        return "`in` may overlap `out` only by being this rank's block of it";
      }
    } else if (what.kind == collective::all_to_all) {
      if (in.size() != out.size()) return "`in` and `out` must have the same length";
      if (what.count % count != 0) return "the length must be a multiple of the number of ranks";
      if (overlaps()) return "`in` and `out` must not overlap";
    }
    return nullptr;
  }

  /// The values that `argument_error` checks, as text for the error message.
  std::string arguments(int ranks) const {
    const std::string group = concat("the group's size is ", ranks);
    if (what.kind == collective::broadcast) return concat("the root is ", what.root, "; ", group);
    return concat("`in` has ", in.size(), " bytes and `out` ", out.size(), "; ", group);
  }

  bool overlaps() const noexcept {
    constexpr std::less<const std::byte*> before;
    return before(in.data(), out.data() + out.size()) && before(out.data(), in.data() + in.size());
  }

  signature what;
  const_bytes in;
  bytes out;
  const arithmetic* kernels = nullptr;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
