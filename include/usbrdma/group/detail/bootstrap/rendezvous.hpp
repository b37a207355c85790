#pragma once

// How the ranks of a job exchange data before they are a group.

#include <string>
#include <vector>

#include <usbrdma/core/task.hpp>
#include <usbrdma/group/detail/bootstrap/rank_info.hpp>
#include <usbrdma/io/detail/net/address.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class rendezvous : immovable {
 public:
  /// Runs one round: contributes `own`, and yields the contributions of all ranks.
  virtual task<per_rank<std::string>> all_gather(std::string own) = 0;

  virtual task<> resolve_coordinator() = 0;

  /// Where the coordinator is. It is known once `resolve_coordinator` has ended.
  virtual const std::vector<socket_address>& coordinator() const noexcept = 0;

  /// Whether the coordinator's addresses are the best guess at a route to `rank`.
  virtual bool is_at_coordinator(int rank, const rank_info& info) const = 0;

 protected:
  ~rendezvous() = default;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
