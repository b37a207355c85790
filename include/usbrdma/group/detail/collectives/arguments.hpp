#pragma once

// Checks the arguments of one rank's call.

#include <string>

#include <usbrdma/core/detail/functional.hpp>
#include <usbrdma/group/detail/collectives/call.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class argument_check {
 public:
  argument_check(const call& request, int rank, int ranks) noexcept
      : call_(&request), rank_(rank), ranks_(ranks) {}

  /// What is wrong with the arguments, or null.
  const char* fault() const {
    const signature& what = call_->what;
    if (what.kind == collective::declined) return "declined";
    if (what.operation > reduce::bit_xor) return "the operation is not a value of usbrdma::reduce";
    if (what.root < 0 || what.root >= ranks_) return "the root is not a rank of the group";
    if (call_->mixes_types) return "the buffers must have one element type";
    if (call_->writes_read_only) return "the buffer for the result is read-only";
    if (reduces(what.kind) &&
        (call_->kernels == nullptr || !call_->kernels->supports(what.operation)))
      return "the element type does not have this operation";
    return what.uneven != 0 ? uneven_fault() : even_fault();
  }

  /// The values that `fault` checks, as text for the error message.
  [[gnu::cold]] std::string values() const {
    const signature& what = call_->what;
    const std::string group = concat("the group's size is ", ranks_);
    if (what.root < 0 || what.root >= ranks_) return concat("the root is ", what.root, "; ", group);
    std::string text = concat(
        "`in` has ", extent(call_->in, call_->in_list), " and `out` ",
        call_->out_list ? extent({}, call_->out_list) : concat(call_->out.size()), "; ", group);
    if (!reduces(what.kind)) return text;
    return concat(text, "; the operation is ", name_of(what.operation), " on ",
                  type_code(what.type).name());
  }

 private:
  static std::string extent(const_bytes whole, const erased_list& list) {
    return list ? concat(list.size(), " blocks") : concat(whole.size(), " bytes");
  }

  static bool overlap(const_bytes one, const_bytes other) noexcept {
    constexpr std::less<const std::byte*> before;
    return !one.empty() && !other.empty() && before(one.data(), other.data() + other.size()) &&
           before(other.data(), one.data() + one.size());
  }

  const char* even_fault() const noexcept {
    const auto count = static_cast<std::size_t>(ranks_);
    const const_bytes in = call_->in;
    const const_bytes out = call_->out;
    if (call_->what.kind == collective::reduce_scatter) {
      if (in.size() != out.size() * count) return "`in` must hold one `out` for each rank";
      if (overlap(in, out) && out.data() != block_of(in, rank_, ranks_).data()) {
        return "`out` may overlap `in` only by being this rank's block of it";
      }
    } else if (call_->what.kind == collective::all_gather) {
      if (out.size() != in.size() * count) return "`out` must hold one `in` for each rank";
      if (overlap(in, out) && in.data() != block_of(out, rank_, ranks_).data()) {
        return "`in` may overlap `out` only by being this rank's block of it";
      }
    } else if (call_->what.kind == collective::all_to_all) {
      if (in.size() != out.size()) return "`in` and `out` must have the same length";
      if (call_->what.count % count != 0)
        return "the length must be a multiple of the number of ranks";
      if (overlap(in, out)) return "`in` and `out` must not overlap";
    }
    return nullptr;
  }

  const char* uneven_fault() const {
    const call& request = *call_;
    const auto count = static_cast<std::size_t>(ranks_);
    for (const erased_list* list : {&request.in_list, &request.out_list}) {
      if (*list && list->size() != count) return "a list must have one block for each rank";
    }
    if (rank_ == request.what.root && !request.in_list && !request.out_list) {
      if (request.pattern == collective::gather && request.out.size() != request.in.size() * count)
        return "`out` must hold one `in` for each rank";
      if (request.pattern == collective::scatter && request.in.size() != request.out.size() * count)
        return "`in` must hold one `out` for each rank";
    }
    if (request.block_to(rank_, ranks_).size() != request.block_from(rank_, ranks_).size())
      return "this rank's own block must have the same length in `in` and `out`";
    return blocks_overlap() ? "blocks may overlap only where this rank's own stays in place"
                            : nullptr;
  }

  bool blocks_overlap() const {
    // A whole `in` of `all_gather` is the block for every rank, and likewise such an `out`.
    const bool has_one_input = call_->pattern == collective::all_gather;
    const bool has_one_output = call_->pattern == collective::reduce_scatter;
    for (int from = 0; from < ranks_; ++from) {
      if (has_one_output && from != rank_) continue;
      const const_bytes target = call_->block_from(from, ranks_);
      for (int other = 0; other < ranks_ && !target.empty(); ++other) {
        if (!has_one_output && other < from && overlap(target, call_->block_from(other, ranks_)))
          return true;
        if (has_one_input && other != rank_) continue;
        const const_bytes source = call_->block_to(other, ranks_);
        const bool is_in_place = from == rank_ && other == rank_ && source.data() == target.data();
        if (!is_in_place && overlap(source, target)) return true;
      }
    }
    return false;
  }

  const call* call_;
  int rank_;
  int ranks_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
