#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

namespace fuzz {

/// Deals out a fuzzer's bytes, and zeros once they are gone.
class input {
 public:
  input(const std::uint8_t* data, std::size_t size) : rest_(std::as_bytes(std::span(data, size))) {}

  bool empty() const noexcept { return rest_.empty(); }

  std::span<const std::byte> take(std::size_t most = SIZE_MAX) noexcept {
    const std::span<const std::byte> part = rest_.first(std::min(most, rest_.size()));
    rest_ = rest_.subspan(part.size());
    return part;
  }

  std::uint8_t byte() noexcept { return empty() ? 0 : static_cast<std::uint8_t>(take(1)[0]); }
  std::size_t below(std::size_t bound) noexcept { return byte() % bound; }

 private:
  std::span<const std::byte> rest_;
};

}  // namespace fuzz
