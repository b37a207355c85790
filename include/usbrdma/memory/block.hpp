#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include <usbrdma/core/list.hpp>
#include <usbrdma/memory/dma_buf.hpp>
#include <usbrdma/memory/mapping.hpp>

namespace usbrdma::detail {

class memory_block;

/// Memory made known to a device. Destroying it deregisters the memory.
class registration : immovable {
 public:
  virtual ~registration() = default;

  std::uint32_t local_key = 0;
  std::uint32_t remote_key = 0;
  /// False for a region that was adopted as const, whose owner may still receive into the memory.
  bool writable = true;
};

/// A device with which memory is registered. Before it goes, it calls `memory_registry::forget`.
class memory_domain {
 public:
  /// Registers a whole block, for local use and, if it is writable, as the target of a peer's
  /// WRITE. Null if the device refuses: the memory is then staged, and nobody asks again.
  virtual std::unique_ptr<registration> enroll(const memory_block& block) noexcept = 0;

 protected:
  ~memory_domain() = default;
};

/// Something that lets a peer into a block, and so must end before the block does.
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

  /// The registration that covers `memory`, made on first use. Null if it must be staged.
  const registration* registration_for(const_bytes memory, memory_domain& domain);

  bool has_dma_bufs() const noexcept { return dma_buf_count_.load(std::memory_order_relaxed) != 0; }

  /// The dma-buf that `memory` lies in, or null.
  std::shared_ptr<const dma_buf> dma_buf_at(const_bytes memory);

  /// Deregisters every block from `domain`.
  void forget(const memory_domain& domain) noexcept;

 private:
  friend memory_block;
  using index = std::multimap<std::uintptr_t, memory_block*>;

  memory_block* find_locked(const_bytes memory) const;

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
    entry_ = registry_->blocks_.emplace(address(), this);
    if (imported_) ++registry_->dma_buf_count_;
  }

  ~memory_block() {
    while (block_user* user = users.front()) user->evict();
    const std::lock_guard lock(registry_->mutex_);
    registry_->blocks_.erase(entry_);
    if (imported_) --registry_->dma_buf_count_;
    slots_.clear();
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
  const dma_buf* imported() const noexcept { return imported_.get(); }

  list<block_user, block_user> users;

 private:
  friend memory_registry;

  struct slot {
    const memory_domain* domain;
    std::unique_ptr<registration> entry;
  };

  std::shared_ptr<memory_registry> registry_;
  memory_registry::index::iterator entry_;
  bytes memory_;
  bool writable_;
  mapping owned_;
  std::shared_ptr<const dma_buf> imported_;
  std::vector<slot> slots_;
};

inline memory_block* memory_registry::find_locked(const_bytes memory) const {
  // Adopted ranges may overlap, so the nearest block need not be the one. Missing one that is
  // buried deeper than this costs only a copy.
  constexpr int deepest = 8;
  const auto address = reinterpret_cast<std::uintptr_t>(memory.data());
  auto at = blocks_.upper_bound(address);
  for (int depth = 0; depth < deepest && at != blocks_.begin(); ++depth) {
    --at;
    if (fits(address - at->first, memory.size(), at->second->memory_.size())) return at->second;
  }
  return nullptr;
}

inline const registration* memory_registry::registration_for(const_bytes memory,
                                                             memory_domain& domain) {
  const std::lock_guard lock(mutex_);
  memory_block* block = find_locked(memory);
  if (block == nullptr || block->memory_.empty()) return nullptr;
  for (const memory_block::slot& slot : block->slots_) {
    if (slot.domain == &domain) return slot.entry.get();
  }
  block->slots_.push_back({&domain, domain.enroll(*block)});
  return block->slots_.back().entry.get();
}

inline std::shared_ptr<const dma_buf> memory_registry::dma_buf_at(const_bytes memory) {
  const std::lock_guard lock(mutex_);
  const memory_block* block = find_locked(memory);
  return block != nullptr ? block->imported_ : nullptr;
}

inline void memory_registry::forget(const memory_domain& domain) noexcept {
  const std::lock_guard lock(mutex_);
  for (const auto& [address, block] : blocks_) {
    std::erase_if(block->slots_, [&](const auto& slot) { return slot.domain == &domain; });
  }
}

}  // namespace usbrdma::detail
