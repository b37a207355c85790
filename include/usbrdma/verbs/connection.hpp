#pragma once

// `verbs::endpoint`: what a queue pair needs to know of its peer.

#include <cstdint>

#include <usbrdma/verbs/gid.hpp>

// Programs may rely on getting these through this header.
#include <usbrdma/memory/dma_buf.hpp>
#include <usbrdma/verbs/port.hpp>

namespace usbrdma::inline USBRDMA_ABI::verbs {

/// What two queue pairs tell each other, by any means, before they connect. It is a plain value.
struct endpoint {
  verbs::gid gid{};
  std::uint32_t queue_pair_number = 0;
  /// The first packet sequence number that this side sends.
  std::uint32_t psn = 0;
  /// The port's address on InfiniBand.
  std::uint16_t lid = 0;
  /// The largest packet that this side takes: 256, 512, 1024, 2048 or 4096. The smaller is used.
  std::uint16_t mtu = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::verbs
