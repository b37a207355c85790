#pragma once

// The sizes of all blocks of a collective in which they may differ.
//
// Each rank knows only its own blocks, but a rank that forwards needs those of others. So they are
// all-gathered with the signatures, which also lets every rank find the same mismatch.

#include <cstdint>
#include <optional>
#include <vector>

#include <usbrdma/group/detail/collectives/call.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class block_table {
 public:
  block_table(int rank, int ranks) noexcept : rank_(rank), ranks_(ranks) {}

  /// The call that fills this table. It has the signature of `request`.
  const call& announce(const call& request) {
    cells_.resize(index_of(ranks_, 0));
    for (int other = 0; other < ranks_; ++other) {
      cells_[index_of(rank_, other)] = {request.block_to(other, ranks_).size(),
                                        request.block_from(other, ranks_).size()};
    }
    announcement_.what = request.what;
    announcement_.pattern = collective::all_gather;
    announcement_.out = std::as_writable_bytes(std::span(cells_));
    announcement_.in = block_of(announcement_.out, rank_, ranks_);
    return announcement_;
  }

  /// In bytes.
  std::size_t size(int source, int target) const noexcept {
    return cells_[index_of(source, target)].sent;
  }

  /// The first block on whose size its two ends differ.
  std::optional<error> disagreement() const {
    for (int source = 0; source < ranks_; ++source) {
      for (int target = 0; target < ranks_; ++target) {
        const std::uint64_t expected = cells_[index_of(target, source)].expected;
        if (size(source, target) == expected) continue;
        return error(errc::collective_mismatch,
                     concat("the ranks disagree: in ", describe(announcement_.what), ", rank ",
                            source, " has ", size(source, target), " bytes for rank ", target,
                            ", which expects ", expected));
      }
    }
    return std::nullopt;
  }

 private:
  struct cell {
    std::uint64_t sent;
    std::uint64_t expected;
  };

  std::size_t index_of(int rank, int other) const noexcept {
    return (static_cast<std::size_t>(rank) * static_cast<std::size_t>(ranks_)) +
           static_cast<std::size_t>(other);
  }

  int rank_;
  int ranks_;
  std::vector<cell> cells_;
  call announcement_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
