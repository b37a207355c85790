// What several files of the plugin's tests set up alike.
#pragma once

#include "ranks.hpp"

namespace test {

inline constexpr std::size_t small = 32 << 10;
inline constexpr std::size_t large = 256 << 10;

inline void set_variable(const char* name, const std::string& value) {
  demand(::setenv(name, value.c_str(), 1) == 0);
}

/// Runs `scene` with version 8 over TCP, and with version 11 over shared memory.
inline void on_one_machine(const std::function<void(const rank&, const nccl::host&)>& scene) {
  for (const int version : {8, 11}) {
    CAPTURE(version);
    on_two_ranks([&](const rank& me) {
      set_variable("USBRDMA_LANES", version == 8 ? "tcp" : "shm");
      scene(me, nccl::host(PLUGIN, version));
    });
  }
}

/// Sends small messages that nobody receives, until the channel has no room for more.
inline std::size_t stall(comm& sender) {
  constexpr std::size_t surely_fit = 56;
  for (std::size_t i = 0; i < surely_fit + nccl::max_requests; ++i) {
    sender.start(small);
    if (i < surely_fit) sender.finish();
  }
  return surely_fit + nccl::max_requests;
}

}  // namespace test
