#pragma once

// SipHash-2-4 (Aumasson and Bernstein), a keyed hash that authenticates short messages.

#include <array>
#include <bit>
#include <cstdint>
#include <span>

#include <usbrdma/core/detail/assert.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

using siphash_key = std::array<std::uint64_t, 2>;

/// The message is the bytes of `words`, each in little-endian order.
inline std::uint64_t siphash(const siphash_key& key,
                             std::span<const std::uint64_t> words) noexcept {
  std::uint64_t v0 = key[0] ^ 0x736f6d6570736575;
  std::uint64_t v1 = key[1] ^ 0x646f72616e646f6d;
  std::uint64_t v2 = key[0] ^ 0x6c7967656e657261;
  std::uint64_t v3 = key[1] ^ 0x7465646279746573;
  const auto mix = [&](int rounds) {
    for (int round = 0; round < rounds; ++round) {
      v0 += v1;
      v2 += v3;
      v1 = std::rotl(v1, 13) ^ v0;
      v3 = std::rotl(v3, 16) ^ v2;
      v0 = std::rotl(v0, 32) + v3;
      v2 += v1;
      v1 = std::rotl(v1, 17) ^ v2;
      v3 = std::rotl(v3, 21) ^ v0;
      v2 = std::rotl(v2, 32);
    }
  };
  const auto absorb = [&](std::uint64_t word) {
    v3 ^= word;
    mix(2);
    v0 ^= word;
  };
  for (const std::uint64_t word : words) absorb(word);
  absorb(std::uint64_t{words.size_bytes()} << 56);
  v2 ^= 0xff;
  mix(4);
  return v0 ^ v1 ^ v2 ^ v3;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
