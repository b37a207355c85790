#pragma once

// `region`: memory that RDMA devices reach without a copy.

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include <usbrdma/memory/detail/registry.hpp>
#include <usbrdma/memory/element.hpp>

namespace usbrdma::inline USBRDMA_ABI {

namespace detail {

/// How the library's layers reach the private parts of its public handles.
struct internal {
  template <class Handle, class... Arguments>
  static Handle make(Arguments&&... arguments) {
    return Handle(std::forward<Arguments>(arguments)...);
  }

  template <class Handle>
  static auto& state(Handle& handle) noexcept {
    return handle.state_;
  }
};

inline cpu_access sync_for_cpu(memory_registry& registry, const_bytes memory, bool writes) {
  return internal::make<cpu_access>(registry.dma_buf_at(memory), writes);
}

}  // namespace detail

/// An array of `T` that RDMA devices reach without a copy, through it or through any span of it.
/// It comes from `context::allocate`, `adopt` or `import_dma_buf`, and is registered with a device
/// once, on first use.
///
/// Destroying it fences its grants: afterwards no peer can touch the memory. While it has grants it
/// belongs to its context's thread, unless the context is shared.
template <detail::element T>
class [[nodiscard]] region {
 public:
  using element_type = T;
  using value_type = std::remove_const_t<T>;
  using iterator = T*;

  region() = default;
  region(region&& other) noexcept
      : state_(std::move(other.state_)), elements_(std::exchange(other.elements_, {})) {}

  region& operator=(region&& other) noexcept {
    state_ = std::move(other.state_);
    elements_ = std::exchange(other.elements_, {});
    return *this;
  }

  ~region() = default;

  std::size_t size() const noexcept { return elements_.size(); }
  std::size_t size_bytes() const noexcept { return elements_.size_bytes(); }
  bool empty() const noexcept { return elements_.empty(); }

  T* data() noexcept { return elements_.data(); }
  T* begin() noexcept { return data(); }
  T* end() noexcept { return data() + size(); }
  T& operator[](std::size_t index) noexcept { return elements_[index]; }

  const T* data() const noexcept { return elements_.data(); }
  const T* begin() const noexcept { return data(); }
  const T* end() const noexcept { return data() + size(); }
  const T& operator[](std::size_t index) const noexcept { return elements_[index]; }

  /// `count` elements from `offset`. Throws `errc::out_of_range`.
  std::span<T> slice(std::size_t offset, std::size_t count) & {
    detail::check_slice(offset, count, size());
    return elements_.subspan(offset, count);
  }

  std::span<const T> slice(std::size_t offset, std::size_t count) const& {
    detail::check_slice(offset, count, size());
    return elements_.subspan(offset, count);
  }

  void slice(std::size_t offset, std::size_t count) && = delete;

 private:
  friend detail::internal;

  region(std::unique_ptr<detail::memory_block> block, std::span<T> elements)
      : state_(std::move(block)), elements_(elements) {}

  std::unique_ptr<detail::memory_block> state_;
  std::span<T> elements_;
};

namespace detail {

/// The block of `registry` that holds `memory`, or null.
template <class Range>
memory_block* block_of(const Range& memory, memory_registry& registry) {
  return registry.find(std::as_bytes(span_of(memory)));
}

/// For a whole region, uses its own block. Adopted regions may overlap, so a search by address
/// could find another.
template <class T>
memory_block* block_of(const region<T>& memory, memory_registry& registry) {
  memory_block* own = internal::state(memory).get();
  return own != nullptr && own->is_in(registry) ? own : block_of(span_of(memory), registry);
}

}  // namespace detail

}  // namespace usbrdma::inline USBRDMA_ABI
