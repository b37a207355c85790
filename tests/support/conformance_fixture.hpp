#pragma once

#include "support/channels.hpp"

namespace test::conformance {

using words = ur::region<std::uint32_t>;

/// What a check gets: a connected pair, and a size in words that takes many chunks.
struct fixture {
  ur::context& ctx;
  ur::channel& client;
  ur::channel& server;
  std::size_t large;

  words make(std::size_t count, std::uint32_t seed) const {
    words memory = ctx.allocate<std::uint32_t>(count);
    fill(memory, seed);
    return memory;
  }
};

}  // namespace test::conformance
