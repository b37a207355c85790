#pragma once

#include "support/hosts.hpp"
#include "support/test.hpp"

namespace test {

inline ur::context_options shared() {
  ur::context_options options;
  options.shared = true;
  return options;
}

/// Makes the calling test case run twice.
inline ur::context_options plain_or_shared() {
  ur::context_options options;
  SUBCASE("plain") {}
  SUBCASE("shared") { options = shared(); }
  return options;
}

}  // namespace test
