#pragma once

// Checks `join_options`, and combines them with the environment.

#include <algorithm>

#include <usbrdma/group/detail/launch/join_settings.hpp>

namespace usbrdma::inline USBRDMA_ABI {
namespace detail {

inline duration time_setting(std::optional<std::chrono::milliseconds> given, const char* option,
                             const char* name, duration usual) {
  if (given) {
    if (given->count() > 0) return saturate(*given);
    throw error(errc::invalid_argument, concat("join_options::", option, " must be positive"));
  }
  const std::optional<std::string_view> text = variable(name);
  if (!text) return usual;
  const std::optional<std::int64_t> count = parse_number<std::int64_t>(*text);
  if (count && *count > 0) return saturate(std::chrono::milliseconds(*count));
  throw error(errc::invalid_argument,
              concat(name, " is ", quote(*text), ": use a positive number of milliseconds"));
}

/// A name that only resolves to loopback does not count: Debian gives a host's own name 127.0.1.1.
inline bool is_loopback(std::string_view address) {
  const host_and_port name = parse_address(address);
  const std::vector<socket_address> literal = look_up(name, true);
  return name.host == "localhost" || (!literal.empty() && literal[0].is_loopback());
}

join_settings::join_settings(const join_options& options)
    : launch(read_launch(
          {options.rank, options.size, options.coordinator, options.job, !options.exchange})),
      timeout(time_setting(options.timeout, "timeout", "USBRDMA_JOIN_TIMEOUT_MS",
                           std::chrono::minutes(2))),
      collective_timeout(time_setting(options.collective_timeout, "collective_timeout",
                                      "USBRDMA_COLLECTIVE_TIMEOUT_MS", std::chrono::minutes(10))),
      probe_time(saturate(options.probe_time)),
      channel(options.channel) {
  if (size > max_ranks) {
    throw error(errc::limit_exceeded,
                concat(source, ": a group has at most ", max_ranks, " ranks, not ", size));
  }
  if (job.size() > longest_job) {
    throw error(errc::limit_exceeded, concat("a job's name has at most ", longest_job, " bytes"));
  }
  if (size == 1) return;
  if (options.exchange) {
    local = false;  // Until its first round has shown where the ranks are.
    return;
  }
  const std::vector<std::string_view> addresses = split(coordinator, ',');
  local = std::all_of(addresses.begin(), addresses.end(), is_loopback);
  ports = derived_ports;
  if (ports.empty()) ports.push_back({parse_address(addresses[0]).port, {}});
  if (ports.front().number == 0) {
    throw error(errc::invalid_argument, concat("the coordinator ", quote(coordinator),
                                               " needs a port that the other ranks know, not 0"));
  }
}

}  // namespace detail

bool is_local(const join_options& options) { return detail::join_settings(options).local; }

}  // namespace usbrdma::inline USBRDMA_ABI
