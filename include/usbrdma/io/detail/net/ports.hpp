#pragma once

// Picks the ports to listen at, within USBRDMA_PORTS if that is set.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include <usbrdma/core/detail/time.hpp>
#include <usbrdma/core/log.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

struct port_range {
  /// USBRDMA_PORTS, if it is set.
  static std::optional<port_range> from_environment() {
    const std::optional<std::string_view> text = variable("USBRDMA_PORTS");
    if (!text) return std::nullopt;
    const std::vector<std::string_view> ends = split(*text, '-');
    const port_range range{parse_number<std::uint16_t>(ends.front()).value_or(0),
                           parse_number<std::uint16_t>(ends.back()).value_or(0)};
    if (ends.size() == 2 && range.first != 0 && range.first <= range.last) return range;
    throw error(errc::invalid_argument,
                concat("USBRDMA_PORTS is ", quote(*text),
                       ": use FIRST-LAST, the lowest and the highest of some ports from 1 to "
                       "65535, as in 7472-7499"));
  }

  std::size_t size() const noexcept { return std::size_t{last} - first + 1; }

  /// After the last port it starts again at the first.
  std::uint16_t at(std::size_t index) const noexcept {
    return static_cast<std::uint16_t>(first + (index % size()));
  }

  std::uint16_t first = 0;
  std::uint16_t last = 0;
};

/// Stands in for a port 0 in an address to listen at.
class port_picker {
 public:
  /// Keeps `ports` free for another use. The kernel's own choice, of a high port, ignores this.
  void reserve(std::vector<std::uint16_t> ports) { reserved_ = std::move(ports); }

  /// Returns the first `open(port)` that does not throw `errc::address_in_use`. Without a range the
  /// port is 0, which leaves the choice to the kernel.
  template <std::invocable<std::uint16_t> Open>
  auto open_at_free_port(Open open) const {
    // Starting anywhere makes it unlikely that a port is taken again while peers still dial it.
    const auto start = static_cast<std::size_t>(clock::now().time_since_epoch().count() / 1000);
    const std::size_t tries = range_ ? range_->size() : kernel_tries;
    for (std::size_t index = 0; index < tries; ++index) {
      const std::uint16_t port = range_ ? range_->at(start + index) : std::uint16_t{0};
      if (std::ranges::count(reserved_, port) != 0) continue;
      try {
        return open(port);
      } catch (const error& failure) {
        if (failure.code() != errc::address_in_use || (!range_ && index + 1 == tries)) throw;
      }
    }
    throw error(errc::limit_exceeded,
                concat("cannot listen: no port of USBRDMA_PORTS=", range_->first, "-", range_->last,
                       " is free. Widen the range: each listener and each rank takes up to two"));
  }

 private:
  /// A port that the kernel picks for one address may be in use on the next.
  static constexpr std::size_t kernel_tries = 32;

  std::optional<port_range> range_ = port_range::from_environment();
  std::vector<std::uint16_t> reserved_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
