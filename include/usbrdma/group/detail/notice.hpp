#pragma once

// The last message that a rank sends to each neighbour: the group has failed, or the rank leaves.

#include <cstdint>
#include <optional>
#include <string>

#include <usbrdma/core/detail/record.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

struct group_failure {
  error cause;
  std::int32_t rank;  ///< The rank at fault, or `no_rank`.
};

struct notice {
  static constexpr std::size_t longest = longest_error_text + 64;

  static notice decode(std::string data) {
    record_reader fields(std::move(data));
    notice found{fields.get<std::uint64_t>("collectives completed"), std::nullopt};
    if (fields.get<std::uint8_t>("failed", 1) == 0) return found;
    const auto rank = fields.get<std::int32_t>("rank");
    found.failure = {fields.get_error(), rank};
    return found;
  }

  std::string encode() const {
    record_writer fields;
    fields.put(completed).put(static_cast<std::uint8_t>(failure.has_value()));
    if (failure) fields.put(failure->rank).put(failure->cause);
    return fields.data();
  }

  std::uint64_t completed = 0;           ///< How many collectives the sender has completed.
  std::optional<group_failure> failure;  ///< None if the sender leaves a working group.
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
