#pragma once

// Checks `channel_options`, and completes them from the environment.

#include <chrono>
#include <memory>
#include <string>

#include <usbrdma/channel/options.hpp>
#include <usbrdma/core/log.hpp>
#include <usbrdma/io/detail/net/ports.hpp>
#include <usbrdma/lanes/filter.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

inline constexpr std::size_t max_id_size = 256;
inline constexpr std::chrono::milliseconds min_peer_timeout{100};
inline constexpr std::chrono::milliseconds max_peer_timeout = std::chrono::hours(24);

/// Options that have been checked, and completed from the environment.
struct channel_settings {
  explicit channel_settings(const channel_options& given)
      : id(given.id.empty() ? own_process_name() : given.id),
        lanes(given.lanes.empty()
                  ? lane_filter(variable("USBRDMA_LANES").value_or(""), "USBRDMA_LANES")
                  : lane_filter(given.lanes, "channel_options::lanes")),
        peer_timeout(peer_timeout_for(given)),
        connect_timeout(saturate(given.connect_timeout)),
        key(given.authenticator),
        on_lane_event(given.on_lane_event) {
    for (const lane_kind_traits& kind : lane_kinds) {
      if (kind.check_environment != nullptr) kind.check_environment();
    }
    if (id.size() > max_id_size)
      throw error(errc::invalid_argument, "channel_options::id has more than 256 bytes");
    if (given.connect_timeout.count() <= 0) {
      throw error(errc::invalid_argument, "channel_options::connect_timeout must be positive");
    }
  }

  std::string id;
  lane_filter lanes;
  std::chrono::milliseconds peer_timeout;
  duration connect_timeout;
  std::shared_ptr<const authenticator> key;
  std::function<void(const lane_info&)> on_lane_event;
  port_picker ports;

 private:
  static std::chrono::milliseconds peer_timeout_for(const channel_options& given) {
    const std::optional<std::string_view> text = variable("USBRDMA_PEER_TIMEOUT_MS");
    if (!given.peer_timeout && !text) return std::chrono::seconds(10);
    const std::chrono::milliseconds timeout =
        given.peer_timeout
            ? *given.peer_timeout
            : std::chrono::milliseconds(parse_number<std::int64_t>(*text).value_or(0));
    if (timeout >= min_peer_timeout && timeout <= max_peer_timeout) return timeout;
    const std::string fault =
        given.peer_timeout ? concat("channel_options::peer_timeout is ", timeout.count(), " ms")
                           : concat("USBRDMA_PEER_TIMEOUT_MS is ", quote(*text));
    throw error(errc::invalid_argument,
                concat(fault, ": use a number of milliseconds from 100 to 86400000"));
  }
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
