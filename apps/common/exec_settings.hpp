// What `usbrdma exec` tells the library that it preloads, through the environment.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace exec_settings {

inline constexpr const char* ports_variable = "USBRDMA_EXEC_PORTS";
/// The whole path of the key, if there is one.
inline constexpr const char* key_variable = "USBRDMA_EXEC_KEY_FILE";
/// Set for --no-key.
inline constexpr const char* no_key_variable = "USBRDMA_EXEC_NO_KEY";

/// llama.cpp's workers, and the ports at which they dial each other.
inline constexpr const char* default_ports = "50052-50059,51052-51059";

/// Where a listener on `port` says that it is under `exec`.
constexpr std::uint16_t announcement_port(std::uint16_t port) {
  constexpr int offset = 10000;
  return static_cast<std::uint16_t>(port + offset <= 65535 ? port + offset : port - offset);
}

class port_list {
 public:
  /// Reads a comma list of PORT and FIRST-LAST, or throws `std::invalid_argument`.
  explicit port_list(std::string_view text) {
    for (std::size_t start = 0; start <= text.size();) {
      const std::string_view item = text.substr(start, text.find(',', start) - start);
      const std::size_t dash = item.find('-');
      const std::uint16_t first = number(item.substr(0, dash));
      const std::uint16_t last = dash == item.npos ? first : number(item.substr(dash + 1));
      if (first == 0 || last < first) {
        throw std::invalid_argument("'" + std::string(item) +
                                    "' is not a port from 1 to 65535, or a range like 8000-8010");
      }
      ranges_.push_back({first, last});
      start += item.size() + 1;
    }
  }

  bool contains(std::uint16_t port) const noexcept {
    return std::ranges::any_of(
        ranges_, [port](range each) { return each.first <= port && port <= each.last; });
  }

 private:
  struct range {
    std::uint16_t first;
    std::uint16_t last;
  };

  /// Zero if `text` is no port.
  static std::uint16_t number(std::string_view text) {
    text.remove_prefix(std::min(text.find_first_not_of(' '), text.size()));
    const char* end = text.data() + (text.find_last_not_of(' ') + 1);
    std::uint16_t port = 0;
    const auto [rest, error] = std::from_chars(text.data(), end, port);
    return error == std::errc{} && rest == end ? port : 0;
  }

  std::vector<range> ranges_;
};

}  // namespace exec_settings
