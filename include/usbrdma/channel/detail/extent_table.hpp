#pragma once

// Checks a user's list of extents or buffers, and keeps it in the form that the engine takes.

#include <deque>
#include <span>
#include <vector>

#include <usbrdma/channel/detail/lists.hpp>
#include <usbrdma/channel/detail/overlap.hpp>
#include <usbrdma/io/detail/loop/event_loop.hpp>
#include <usbrdma/memory/region.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The engine's copy of one operation's list. Empty entries are left out, and neighbours that are
/// contiguous at both ends are joined. While it is in use, the CPU may access the GPU buffers that
/// the operation names.
class extent_table : public list_node<extent_table> {
 public:
  static constexpr std::size_t max_entries = std::size_t{1} << 20;

  /// A loop's tables, which keep their storage so that a list costs no allocation after warm-up.
  struct cache {
    explicit cache(event_loop& /*loop*/) {}

    std::deque<extent_table> tables;
    list<extent_table, extent_table> unused;
    overlap_finder overlaps;
  };

  explicit extent_table(cache& home) noexcept : home_(&home) {}

  /// A table for `step`, until `release`. Throws if `entries` are not valid.
  static extent_table& acquire(event_loop& loop, const request_params& step,
                               const user_list& entries) {
    auto& home = loop.service<cache>();
    extent_table& table =
        home.unused.empty() ? home.tables.emplace_back(home) : *home.unused.pop_front();
    try {
      table.fill(*loop.memory(), step, entries);
    } catch (...) {
      table.release();
      throw;
    }
    return table;
  }

  void release() noexcept {
    extents_.clear();
    accesses_.clear();
    home_->unused.push_front(*this);
  }

  std::span<const byte_extent> extents() const noexcept { return extents_; }

 private:
  void fill(memory_registry& registry, const request_params& step, const user_list& entries) {
    const bool has_buffers = entries.buffer_at != nullptr;
    const char* noun = has_buffers ? "buffers" : "extents";
    if (entries.count > max_entries) {
      throw error(errc::limit_exceeded, concat("the list has ", entries.count, " ", noun,
                                               ", and the limit is ", max_entries));
    }
    home_->overlaps.clear();
    has_buffers ? add_buffers(step, entries) : add_extents(step, entries);
    if (const auto pair = home_->overlaps.find()) {
      const char* where = step.what == request_params::kind::write ? "remote" : "local";
      throw error(errc::invalid_argument, concat(noun, " ", pair->first, " and ", pair->second,
                                                 " overlap in the ", where, " memory"));
    }
    if (registry.has_dma_bufs()) claim_for_cpu(registry, step, entries);
  }

  void add_buffers(const request_params& step, const user_list& entries) {
    std::uint64_t offset = 0;
    for (std::size_t index = 0; index < entries.count; ++index) {
      const bytes buffer = entries.buffer_at(entries.entries, index);
      if (buffer.empty()) continue;
      if (step.is_receive())
        home_->overlaps.add(reinterpret_cast<std::uintptr_t>(buffer.data()), buffer.size(), index);
      append(buffer, offset);
      offset += buffer.size();
    }
  }

  void add_extents(const request_params& step, const user_list& entries) {
    const std::size_t unit = step.element_size;
    const std::size_t local_count = step.buffer.size() / unit;
    // A `remote` comes from the peer. Its offsets in bytes must not wrap, whatever size it claims.
    const std::size_t remote_count = std::min(entries.remote_count, SIZE_MAX / unit);
    const bool is_write = step.what == request_params::kind::write;
    for (std::size_t index = 0; index < entries.count; ++index) {
      const extent next = static_cast<const extent*>(entries.entries)[index];
      if (!fits(next.local, next.count, local_count))
        throw beyond(index, next.count, next.local, "local", local_count);
      if (!fits(next.remote, next.count, remote_count))
        throw beyond(index, next.count, next.remote, "remote", remote_count);
      if (next.count == 0) continue;
      home_->overlaps.add(is_write ? next.remote : next.local, next.count, index);
      append(step.buffer.subspan(next.local * unit, next.count * unit), next.remote * unit);
    }
  }

  [[gnu::cold]] static error beyond(std::size_t index, std::size_t count, std::size_t offset,
                                    const char* side, std::size_t size) {
    return {errc::out_of_range, concat("extent ", index, " has ", count, " elements at offset ",
                                       offset, ", and the ", side, " memory has only ", size)};
  }

  void append(bytes local, std::uint64_t remote) {
    if (extents_.empty()) return extents_.push_back({local, 0, remote});
    byte_extent& last = extents_.back();
    const std::size_t size = last.local.size();
    if (last.local.data() + size != local.data() || last.remote + size != remote)
      return extents_.push_back({local, last.offset + size, remote});
    last.local = {last.local.data(), size + local.size()};
  }

  void claim_for_cpu(memory_registry& registry, const request_params& step,
                     const user_list& entries) {
    const bool writes = step.is_receive() || step.what == request_params::kind::read;
    if (entries.buffer_at == nullptr)
      return accesses_.push_back(sync_for_cpu(registry, step.buffer, writes));
    std::shared_ptr<const dma_buf> previous;
    for (std::size_t index = 0; index < entries.count; ++index) {
      const bytes buffer = entries.buffer_at(entries.entries, index);
      const std::shared_ptr<const dma_buf> holder = registry.dma_buf_at(buffer);
      if (holder && std::exchange(previous, holder) != holder)
        accesses_.push_back(sync_for_cpu(registry, buffer, writes));
    }
  }

  cache* home_;
  std::vector<byte_extent> extents_;
  std::vector<cpu_access> accesses_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
