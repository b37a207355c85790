#pragma once

// Sorts the short lists of set-up code. `std::sort` generates several times the code for each type.

#include <cstddef>
#include <utility>
#include <vector>

#include <usbrdma/version.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A stable sort in quadratic time.
template <class T, class Less>
[[gnu::cold]] void insertion_sort(std::vector<T>& items, Less less) {
  for (std::size_t next = 1; next < items.size(); ++next) {
    for (std::size_t at = next; at > 0 && less(items[at], items[at - 1]); --at) {
      std::swap(items[at], items[at - 1]);
    }
  }
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
