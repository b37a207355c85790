#pragma once

// The environment variables that say how RDMA cards address their packets.

#include <cstdint>
#include <optional>

#include <usbrdma/core/log.hpp>
#include <usbrdma/verbs/options.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

struct verbs_settings {
  /// Throws `errc::invalid_argument`, naming the variable.
  static verbs_settings from_environment() {
    const auto& names = fallback_variables;
    return {read("USBRDMA_GID_INDEX", names.gid_index, 255),
            read("USBRDMA_TRAFFIC_CLASS", names.traffic_class, 255).value_or(0),
            read("USBRDMA_SERVICE_LEVEL", names.service_level, 15).value_or(0)};
  }

  /// The only row of the GID table that may be used.
  std::optional<std::uint8_t> gid_index;
  std::uint8_t traffic_class = 0;
  std::uint8_t service_level = 0;

 private:
  static std::optional<std::uint8_t> read(const char* own, const char* fallback, unsigned most) {
    const char* name = fallback == nullptr || variable(own) ? own : fallback;
    const std::optional<std::string_view> text = variable(name);
    if (!text || (name == fallback && *text == "-1")) return std::nullopt;
    const std::optional<unsigned> number = parse_number<unsigned>(*text);
    if (number && *number <= most) return static_cast<std::uint8_t>(*number);
    throw error(errc::invalid_argument,
                concat(name, " is ", quote(*text), ": use a number from 0 to ", most));
  }
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
