#pragma once

#include <array>
#include <string>
#include <string_view>

#include "fuzz/input.hpp"

namespace fuzz {

/// The rest of `from` as it is, or `valid` with a few edits that it spells. Edits reach the last
/// fields of a record, and the edges of their ranges, which random bytes seldom do.
inline std::string damage(std::string valid, input& from) {
  using namespace std::string_view_literals;
  constexpr std::array words{".."sv, "/"sv, "\n"sv, "\0"sv, "\xff\xff\xff\xff\xff\xff\xff\xff"sv};
  const std::size_t edits = from.below(4);
  if (edits == 0) {
    const std::span<const std::byte> rest = from.take();
    return {reinterpret_cast<const char*>(rest.data()), rest.size()};
  }
  for (std::size_t count = 0; count < edits && !valid.empty() && !from.empty(); ++count) {
    const std::size_t at = from.below(valid.size());
    switch (from.below(8)) {
      case 0: valid.resize(at); break;
      case 1: valid.insert(at, 1, static_cast<char>(from.byte())); break;
      case 2: valid[at] = static_cast<char>(from.byte()); break;
      case 3:
      case 4: ++valid[at]; break;
      case 5: --valid[at]; break;
      default: {
        const std::string_view word = words.at(from.below(words.size()));
        valid.replace(at, word.size(), word);
      }
    }
  }
  return valid;
}

}  // namespace fuzz
