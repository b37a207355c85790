#pragma once

#include <usbrdma/channel/status.hpp>

#include "support/test.hpp"

namespace test {

inline ur::process_status own_status() {
  std::vector<ur::process_status> found = ur::running_processes({::getpid()});
  REQUIRE(found.size() == 1);
  return std::move(found.front());
}

/// The one channel of this process whose side is called `id`.
inline ur::process_status::channel status_of_side(const std::string& id) {
  const ur::process_status process = own_status();
  REQUIRE(process.problem == "");
  REQUIRE(std::ranges::count(process.channels, id, &ur::process_status::channel::id) == 1);
  return *std::ranges::find(process.channels, id, &ur::process_status::channel::id);
}

}  // namespace test
