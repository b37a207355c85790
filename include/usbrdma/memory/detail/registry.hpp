#pragma once

// Tracks a context's regions, and their registrations with RDMA devices.

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include <usbrdma/core/detail/list.hpp>
#include <usbrdma/core/detail/loop_lock.hpp>
#include <usbrdma/memory/detail/mapping.hpp>
#include <usbrdma/memory/dma_buf.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class memory_block;

/// Memory made known to a device. Destroying it deregisters the memory.
class registration : immovable {
 public:
  /// Large memory is registered on another thread, and is pending until that has ended.
  enum class state : std::uint8_t { pending, ready, refused };

  virtual ~registration() = default;

  bool is_ready() const noexcept { return status == state::ready; }

  std::atomic<state> status = state::ready;
  /// Valid once it is ready.
  std::uint32_t local_key = 0;
  std::uint32_t remote_key = 0;
  /// False for a region that was adopted as const, whose owner may still receive into the memory.
  bool writable = true;
};

/// Whether only this side uses a region's registration, or a peer also writes through it. The
/// second kind serves for local use too.
enum class region_use : std::uint8_t { local, peer_writes };

/// A device with which memory is registered. It calls `memory_registry::forget` before it is
/// destroyed.
class memory_domain {
 public:
  /// Registers a whole block, or starts to. If the result is null or is refused, the memory is
  /// copied through a staging buffer, and the registration is not tried again.
  virtual std::unique_ptr<registration> register_block(const memory_block& block,
                                                       region_use use) noexcept = 0;

 protected:
  ~memory_domain() = default;
};

/// Something that gives a peer access to a block, such as a grant. It must end before the block
/// does.
class block_user : public list_node<block_user> {
 public:
  /// Leaves the block's list, and returns when no peer or device can touch the block through it.
  virtual void evict() noexcept = 0;

 protected:
  ~block_user() = default;
};

/// Finds the region, if any, that a span lies in. It is what makes any view of a region zero-copy.
class memory_registry : immovable {
 public:
  /// The block that holds all of `memory`, or null.
  memory_block* find(const_bytes memory) {
    const std::lock_guard lock(mutex_);
    return find_locked(memory);
  }

  /// The registration that covers `memory`, made on first use and perhaps still pending. Null if
  /// the memory must be staged.
  const registration* registration_for(const_bytes memory, memory_domain& domain, region_use use);

  bool has_dma_bufs() const noexcept { return dma_buf_count_.load(std::memory_order_relaxed) != 0; }

  /// The dma-buf that `memory` lies in, or null.
  std::shared_ptr<const dma_buf> dma_buf_at(const_bytes memory);

  /// Deregisters every block from `domain`.
  void forget(const memory_domain& domain) noexcept;

 private:
  friend memory_block;

  // Adopted ranges may overlap, so the block that starts nearest below an address need not hold it.
  struct entry {
    memory_block* block;
    /// Of this block and all that start before it, the one that ends last.
    memory_block* furthest;
  };

  using index = std::multimap<std::uintptr_t, entry>;

  memory_block* find_locked(const_bytes memory) const;
  /// Recomputes `furthest` from `first` on, after an insertion there or an erasure before it.
  void update_furthest(index::iterator first) noexcept;

  std::mutex mutex_;  // A region without grants may be destroyed on any thread.
  index blocks_;
  std::atomic<std::size_t> dma_buf_count_ = 0;
};

/// The untyped state of a region.
class memory_block : immovable {
 public:
  /// `owned` is empty if the memory is the user's, or that of `imported`.
  memory_block(std::shared_ptr<memory_registry> registry, const_bytes memory, bool writable,
               mapping owned, std::shared_ptr<const dma_buf> imported = {})
      : registry_(std::move(registry)),
        memory_(unconst(memory)),
        writable_(writable),
        owned_(std::move(owned)),
        imported_(std::move(imported)) {
    const std::lock_guard lock(registry_->mutex_);
    entry_ = registry_->blocks_.emplace(address(), memory_registry::entry{this, nullptr});
    registry_->update_furthest(entry_);
    if (imported_) ++registry_->dma_buf_count_;
  }

  ~memory_block() {
    evict_users();
    const std::lock_guard lock(registry_->mutex_);
    registry_->update_furthest(registry_->blocks_.erase(entry_));
    if (imported_) --registry_->dma_buf_count_;
  }

  bytes memory() const noexcept { return memory_; }
  std::uintptr_t address() const noexcept {
    return reinterpret_cast<std::uintptr_t>(memory_.data());
  }
  bool writable() const noexcept { return writable_; }
  bool is_in(const memory_registry& registry) const noexcept {
    return registry_.get() == &registry;
  }

  bool asked_for_huge_pages() const noexcept { return owned_.pages().size() >= mapping::huge_page; }

  /// Null for ordinary memory.
  const std::shared_ptr<const dma_buf>& imported() const noexcept { return imported_; }

  /// The caller of either holds `lock`, which is that of the block's context.
  void add_user(block_user& user, const shared_loop_lock& lock) noexcept {
    if (users_lock_ == nullptr) users_lock_ = lock;
    users_.push_back(user);
  }

  void remove_user(block_user& user) noexcept { users_.erase(user); }

 private:
  friend memory_registry;

  struct slot {
    const memory_domain* domain;
    region_use use;
    std::unique_ptr<registration> entry;
  };

  void evict_users() noexcept {
    const loop_guard guard(users_lock_);
    while (block_user* user = users_.front()) user->evict();
  }

  std::uintptr_t end_address() const noexcept { return address() + memory_.size(); }

  std::shared_ptr<memory_registry> registry_;
  memory_registry::index::iterator entry_;
  list<block_user, block_user> users_;
  shared_loop_lock users_lock_;  // Null until the block has had a user.
  bytes memory_;
  bool writable_;
  mapping owned_;
  std::shared_ptr<const dma_buf> imported_;
  std::vector<slot> slots_;  // Last, so that registrations end before the memory is unmapped.
};

inline memory_block* memory_registry::find_locked(const_bytes memory) const {
  const auto address = reinterpret_cast<std::uintptr_t>(memory.data());
  const auto after = blocks_.upper_bound(address);
  if (after == blocks_.begin()) return nullptr;
  const entry& nearest = std::prev(after)->second;
  for (memory_block* block : {nearest.block, nearest.furthest}) {
    if (fits(address - block->address(), memory.size(), block->memory_.size())) return block;
  }
  return nullptr;
}

inline void memory_registry::update_furthest(index::iterator first) noexcept {
  memory_block* furthest = first == blocks_.begin() ? nullptr : std::prev(first)->second.furthest;
  for (auto at = first; at != blocks_.end(); ++at) {
    entry& next = at->second;
    if (furthest == nullptr || next.block->end_address() >= furthest->end_address()) {
      furthest = next.block;
    }
    if (std::exchange(next.furthest, furthest) == furthest) return;
  }
}

inline const registration* memory_registry::registration_for(const_bytes memory,
                                                             memory_domain& domain,
                                                             region_use use) {
  const std::lock_guard lock(mutex_);
  memory_block* block = find_locked(memory);
  if (block == nullptr || block->memory_.empty()) return nullptr;
  if (use == region_use::peer_writes && !block->writable_) return nullptr;
  const auto usable = [](const memory_block::slot& slot) {
    const bool refused = !slot.entry || slot.entry->status == registration::state::refused;
    return refused ? nullptr : slot.entry.get();
  };
  // Take the first slot that allows `use`. A `local` slot is never added after a `peer_writes` one.
  for (const memory_block::slot& slot : block->slots_) {
    if (slot.domain == &domain && slot.use >= use) return usable(slot);
  }
  block->slots_.push_back({&domain, use, domain.register_block(*block, use)});
  return usable(block->slots_.back());
}

inline std::shared_ptr<const dma_buf> memory_registry::dma_buf_at(const_bytes memory) {
  const std::lock_guard lock(mutex_);
  const memory_block* block = find_locked(memory);
  return block != nullptr ? block->imported_ : nullptr;
}

inline void memory_registry::forget(const memory_domain& domain) noexcept {
  // Deregistering takes time in proportion to the size, so these end after the lock is released.
  std::vector<std::unique_ptr<registration>> ending;
  const std::lock_guard lock(mutex_);
  for (const auto& [address, each] : blocks_) {
    for (memory_block::slot& slot : each.block->slots_) {
      if (slot.domain == &domain) ending.push_back(std::move(slot.entry));
    }
    std::erase_if(each.block->slots_, [&](const auto& slot) { return slot.domain == &domain; });
  }
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
