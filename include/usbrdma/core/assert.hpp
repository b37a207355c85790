#pragma once

#include <cstdio>
#include <cstdlib>

namespace usbrdma::detail {

/// Ends the process. For broken invariants and for misuse that would otherwise corrupt memory.
[[noreturn, gnu::cold]] inline void panic(const char* message) noexcept {
  static_cast<void>(std::fprintf(stderr, "usbrdma: %s\n", message));
  std::abort();
}

/// An assertion that stays on in release builds. `invariant` says what must hold.
inline void ensure(bool holds, const char* invariant) noexcept {
  if (!holds) [[unlikely]] {
    static_cast<void>(std::fprintf(stderr, "usbrdma: broken rule: %s\n", invariant));
    std::abort();
  }
}

/// A base for types that others point at.
class immovable {
 public:
  immovable(const immovable&) = delete;
  immovable& operator=(const immovable&) = delete;

 protected:
  immovable() = default;
  ~immovable() = default;
};

}  // namespace usbrdma::detail
