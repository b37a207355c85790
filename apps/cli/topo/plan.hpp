// How a cluster is meant to be cabled, as an MLX hostfile or device matrix says.
#pragma once

#include <string>
#include <vector>

namespace cli::topo {

enum class shape { any, chain, ring, mesh };

struct plan {
  /// Names the file in messages. Empty if there is no plan.
  std::string origin;
  /// Each rank's `ssh` name. A device matrix has none.
  std::vector<std::string> hosts;
  /// `ports[i][j][k]` is the device on rank `i` of its `k`th cable to rank `j`.
  std::vector<std::vector<std::vector<std::string>>> ports;
  /// Which pairs must be linked, whatever the ports.
  shape links = shape::any;
  /// Whether the ring is one of TCP connections, which needs no cables of its own.
  bool allows_lan = false;

  int size() const { return static_cast<int>(ports.size()); }
};

/// Reads either kind of file. Throws `std::runtime_error`, naming the place and the cause.
plan read_plan(const std::string& path);

}  // namespace cli::topo
