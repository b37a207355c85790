#pragma once

// `trigger`: the words through which a GPU starts a collective and learns of its end.

#include <cstdint>
#include <limits>

#include <usbrdma/version.hpp>

namespace usbrdma::inline USBRDMA_ABI {

/// Three words in memory that a device and the CPU see coherently. They are plain integers, so that
/// a kernel can use them: on the CPU, use `std::atomic_ref`.
///
/// The device writes its data, adds one to `requested` with release order, and waits until
/// `completed` is at least as large. Then, unless `failure` is set, the result is in place.
struct trigger {
  /// What `completed` becomes at the end, so that this wait and all later ones return. It is the
  /// largest value also for drivers that compare words as signed.
  static constexpr std::uint64_t ended = std::numeric_limits<std::int64_t>::max();

  std::uint64_t requested = 0;
  std::uint64_t unused[15]{};  // Keeps each side's words on cache lines of their own.
  std::uint64_t completed = 0;
  /// Zero, or the `errc` that has ended the collectives. It is set before `completed` is `ended`.
  std::uint64_t failure = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI
