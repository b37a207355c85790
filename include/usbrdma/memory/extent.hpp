#pragma once

// `extent`: one entry in the list of a scattered write or read.

#include <cstddef>

#include <usbrdma/version.hpp>

namespace usbrdma::inline USBRDMA_ABI {

/// `count` elements at offset `local` in a buffer of this side, and at offset `remote` in the
/// peer's memory. The offsets are in elements too.
struct extent {
  std::size_t local = 0;
  std::size_t remote = 0;
  std::size_t count = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI
