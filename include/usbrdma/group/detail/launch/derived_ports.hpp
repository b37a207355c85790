#pragma once

// The coordinator's port under launchers that give us none. Every rank derives the same few, and
// rank 0 takes the first that is free.

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <usbrdma/io/detail/net/ports.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

struct coordinator_port {
  std::uint16_t number = 0;
  /// What ranks add to their job's name at this port. Two jobs with one name can be told apart
  /// only by their launchers' ports, and one may step onto the port of the other.
  std::string job_suffix;
};

inline constexpr std::size_t max_derived_ports = 8;

/// Ports that follow from `job`. Without USBRDMA_PORTS they lie below the kernel's ephemeral range
/// and torchrun's 29500.
inline std::vector<coordinator_port> ports_for_job(std::string_view job,
                                                   const std::string& job_suffix = {}) {
  const port_range range = port_range::from_environment().value_or(port_range{20'000, 28'999});
  std::uint32_t hash = 2'166'136'261U;
  for (const char letter : job) hash = (hash ^ static_cast<unsigned char>(letter)) * 16'777'619U;
  // The ranks' own listeners avoid these ports, and need most of a small range.
  const std::size_t count = std::clamp<std::size_t>(range.size() / 4, 1, max_derived_ports);
  std::vector<coordinator_port> ports;
  for (std::size_t step = 0; step < count; ++step)
    ports.push_back({range.at(hash + step), job_suffix});
  return ports;
}

/// The ports after `taken`, which the launcher's own service occupies.
inline std::vector<coordinator_port> ports_beside(int taken) {
  const std::string job_suffix = concat("@", taken);
  if (port_range::from_environment()) return ports_for_job(job_suffix, job_suffix);
  std::vector<coordinator_port> ports;
  for (int step = 1; ports.size() < max_derived_ports; ++step) {
    const int number = taken + step <= 65'535 ? taken + step : 65'535 - step;
    ports.push_back({static_cast<std::uint16_t>(number), step == 1 ? "" : job_suffix});
  }
  return ports;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
