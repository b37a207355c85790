#pragma once

#include <string>

#include "fuzz/input.hpp"

namespace fuzz {

/// The rest of `from` as it is, or `valid` with the edits that it spells. Edits reach the last
/// fields of a record at once, which random bytes do only after a long search.
inline std::string damage(std::string valid, input& from) {
  if (from.below(2) == 0) {
    const std::span<const std::byte> rest = from.take();
    return {reinterpret_cast<const char*>(rest.data()), rest.size()};
  }
  while (!from.empty()) {
    const std::size_t at = from.below(valid.size() + 1);
    const std::size_t edit = from.below(8);
    if (edit == 0) {
      valid.resize(at);
    } else if (edit == 1) {
      valid.insert(at, 1, static_cast<char>(from.byte()));
    } else {
      const std::size_t count = edit == 2 ? 8 : 1;
      valid.replace(at, count, count, static_cast<char>(from.byte()));
    }
  }
  return valid;
}

}  // namespace fuzz
