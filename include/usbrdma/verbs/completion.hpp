#pragma once

// `verbs::immediate` and `verbs::completion`: immediate data, and what a receive found.

#include <cstddef>
#include <cstdint>
#include <optional>

#include <usbrdma/version.hpp>

namespace usbrdma::inline USBRDMA_ABI::verbs {

/// 32 bits that go with a SEND or a WRITE to the peer's receive. They travel in network byte order,
/// so a plain verbs program uses `htonl` and `ntohl`.
enum class immediate : std::uint32_t {};

/// What used up a receive.
struct completion {
  enum class kind : std::uint8_t {
    /// A SEND, whose bytes are in the receive's buffer.
    send,
    /// A WRITE with immediate data. Its bytes are in the window, and the buffer is as it was.
    write,
  };

  kind what = kind::send;
  /// The elements that the buffer received, so zero for a WRITE.
  std::size_t size = 0;
  std::optional<std::uint32_t> immediate;
  /// The length of a WRITE. The USB4 driver does not report it.
  std::optional<std::size_t> bytes_written;
};

}  // namespace usbrdma::inline USBRDMA_ABI::verbs
