#pragma once

// One rank's call of a collective, with its element type erased.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>

#include <usbrdma/group/detail/collectives/arithmetic.hpp>
#include <usbrdma/group/detail/collectives/operand.hpp>
#include <usbrdma/group/detail/collectives/signature.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The `index`th of `count` equal blocks.
template <class Byte>
std::span<Byte> block_of(std::span<Byte> memory, int index, int count) noexcept {
  const std::size_t size = memory.size() / static_cast<std::size_t>(count);
  return memory.subspan(static_cast<std::size_t>(index) * size, size);
}

/// Where the `index`th of `count` nearly equal shares of `size` bytes starts.
inline std::size_t share_start(std::size_t size, std::size_t index, std::size_t count) noexcept {
  constexpr std::size_t grain = 128;  // A multiple of every element that can be reduced.
  return std::min(index * ((size + (count * grain) - 1) / (count * grain) * grain), size);
}

inline std::size_t share_size(std::size_t size, std::size_t index, std::size_t count) noexcept {
  return share_start(size, index + 1, count) - share_start(size, index, count);
}

template <class Byte>
std::span<Byte> share_of(std::span<Byte> memory, std::size_t index, std::size_t count) noexcept {
  return memory.subspan(share_start(memory.size(), index, count),
                        share_size(memory.size(), index, count));
}

inline void copy_whole(bytes to, const_bytes from) noexcept {
  ensure(to.size() == from.size(), "a copy fills its target");
  if (!from.empty() && to.data() != from.data()) std::memcpy(to.data(), from.data(), from.size());
}

struct call {
  call() = default;

  explicit call(collective kind, int root = 0) noexcept
      : what{.kind = kind, .root = root},
        pattern(kind == collective::split ? collective::all_gather : kind) {
    what.uneven = kind == collective::gather || kind == collective::scatter ? 1 : 0;
  }

  template <class In, class Out>
  static call of(collective kind, In&& in, Out&& out, int root = 0) {
    call made(kind, root);
    made.set_input(in);
    made.set_output(out);
    return made;
  }

  template <class In, class Out>
  static call of(collective kind, In&& in, Out&& out, reduce operation, int root = 0) {
    call made = of(kind, in, out, root);
    made.what.operation = operation;
    made.kernels = arithmetic_for<std::remove_cvref_t<Out>>(out);
    // Even an empty `out` chooses the kernels, with which this rank combines the data of others.
    made.mixes_types |= erased_buffer::of(out).type.bits() != made.what.type;
    return made;
  }

  template <class R>
  void set_input(R& given) {
    const erased_buffer whole = take(given, in_list, false);
    in = whole.memory;
    if (what.uneven == 0) what.count = whole.count;
  }

  template <class R>
  void set_output(R& given) {
    out = take(given, out_list, true).memory;
  }

  /// What this rank contributes to the result of `rank`.
  const_bytes block_to(int rank, int ranks) const {
    if (in_list) return in_list[rank].memory;
    if (pattern == collective::gather) return rank == what.root ? in : const_bytes();
    return pattern == collective::all_gather ? in : block_of(in, rank, ranks);
  }

  /// Where the contribution of `rank` goes.
  bytes block_from(int rank, int ranks) const {
    if (out_list) return out_list[rank].memory;
    if (pattern == collective::scatter) return rank == what.root ? out : bytes();
    return pattern == collective::reduce_scatter ? out : block_of(out, rank, ranks);
  }

  void combine(bytes result, const_bytes one, const_bytes other) const noexcept {
    kernels->combine(what.operation, result, one, other);
  }

  /// Finishes a reduction over all `ranks`: an average is divided by their number.
  void complete(bytes result, int ranks) const noexcept {
    if (what.operation == reduce::average) kernels->divide(result, ranks);
  }

  signature what;
  collective pattern = collective::barrier;  ///< How the data moves, which is usually `what.kind`.
  bool has_type = false;                     ///< Whether `what.type` is that of an actual element.
  bool mixes_types = false;
  bool writes_read_only = false;
  const_bytes in;
  bytes out;
  erased_list in_list;
  erased_list out_list;
  const arithmetic* kernels = nullptr;

 private:
  /// Yields the buffer, or an empty one if `given` is a list.
  template <class R>
  erased_buffer take(R& given, erased_list& list, bool writes) {
    if constexpr (list_operand<R&>) {
      list = erased_list(span_of(given));
      what.uneven = 1;
      what.count = 0;
      for (const auto& block : given) note(erased_buffer::of(block), writes);
      return {};
    } else {
      const erased_buffer whole = erased_buffer::of(given);
      note(whole, writes);
      return whole;
    }
  }

  void note(const erased_buffer& buffer, bool writes) noexcept {
    if (!has_type) what.type = buffer.type.bits();
    if (buffer.count == 0) return;
    has_type = true;
    mixes_types |= what.type != buffer.type.bits();
    writes_read_only |= writes && !buffer.is_writable;
  }
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
