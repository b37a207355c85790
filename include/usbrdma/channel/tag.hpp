#pragma once

// How messages are labelled and selected: `tag`, `tag_mask`, `message_info` and `notice`.

#include <concepts>
#include <cstddef>
#include <cstdint>

#include <usbrdma/memory/element.hpp>

namespace usbrdma::inline USBRDMA_ABI {

/// Labels a channel's messages for matching. Those with one tag match in the order sent, and a tag
/// that nobody reads holds up no other.
struct tag {
  constexpr tag() = default;

  template <std::integral T>
  constexpr explicit tag(T number) noexcept : value(static_cast<std::uint64_t>(number)) {}

  bool operator==(const tag&) const = default;

  std::uint64_t value = 0;
};

/// Selects the tags that equal `label` in the bits that are set in `mask`.
struct tag_mask {
  constexpr explicit tag_mask(tag wanted, std::uint64_t compared) noexcept
      : label(wanted), mask(compared) {}

  tag label;
  std::uint64_t mask;
};

inline constexpr tag_mask any_tag{tag{}, 0};

/// The message that a receive or a probe has found under a `tag_mask`, or from any rank.
struct message_info {
  tag label;
  std::size_t size = 0;  ///< In elements.
  int source = -1;       ///< The sender's rank. A `channel` knows no ranks, and gives -1.
};

/// A message that follows a write or a read, once all its bytes are in place. The peer takes it
/// like any other, with `recv_value<T>(label)`.
template <detail::plain_value T>
struct notice {
  tag label;
  T value;
};

template <class T>
notice(tag, T) -> notice<T>;

}  // namespace usbrdma::inline USBRDMA_ABI
