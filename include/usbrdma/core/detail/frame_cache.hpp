#pragma once

// The allocator for coroutine frames.

#include <array>
#include <bit>
#include <cstddef>
#include <new>

#include <usbrdma/core/detail/poison.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Recycles coroutine frames on each thread, so that after warm-up a loop never calls `operator
/// new`.
class frame_cache {
 public:
  static void* allocate(std::size_t size) {
    const std::size_t size_class = size_class_for(size);
    if (size_class >= size_classes) return ::operator new(size);
    frame_cache& cache = local();
    if (cache.free_[size_class] == nullptr) return ::operator new(bytes_of(size_class));
    return cache.take(size_class);
  }

  static void release(void* frame, std::size_t size) noexcept {
    const std::size_t size_class = size_class_for(size);
    frame_cache& cache = local();
    if (size_class >= size_classes || cache.room_ < bytes_of(size_class))
      return ::operator delete(frame);
    static thread_local const cleanup at_thread_exit;
    cache.room_ -= bytes_of(size_class);
    cache.free_[size_class] = new (frame) free_frame{cache.free_[size_class]};
    poison(static_cast<free_frame*>(frame) + 1, bytes_of(size_class) - sizeof(free_frame));
  }

 private:
  struct free_frame {
    free_frame* next;
  };

  // Frees the cached frames at thread exit. The cache itself has no destructor, because frames may
  // still be released after thread-local destructors have run.
  struct cleanup {
    ~cleanup() {
      frame_cache& cache = local();
      for (std::size_t size_class = 0; size_class < size_classes; ++size_class) {
        while (cache.free_[size_class] != nullptr) ::operator delete(cache.take(size_class));
      }
      cache.room_ = 0;
    }
  };

  static constexpr std::size_t smallest = 128;
  static constexpr std::size_t size_classes = 10;

  static constexpr std::size_t bytes_of(std::size_t size_class) { return smallest << size_class; }
  static constexpr std::size_t size_class_for(std::size_t size) {
    return static_cast<std::size_t>(std::bit_width((size - 1) / smallest));
  }

  static frame_cache& local() noexcept {
    static constinit thread_local frame_cache cache;
    return cache;
  }

  void* take(std::size_t size_class) noexcept {
    free_frame* frame = free_[size_class];
    unpoison(frame, bytes_of(size_class));
    free_[size_class] = frame->next;
    room_ += bytes_of(size_class);
    return frame;
  }

  std::array<free_frame*, size_classes> free_{};
  std::size_t room_ = std::size_t{4} << 20;
};

/// Allocates from the cache. Another thread may deallocate.
template <class T>
struct frame_allocator {
  using value_type = T;

  frame_allocator() = default;

  template <class U>
  frame_allocator(frame_allocator<U> /*other*/) noexcept {}  // NOLINT(*-explicit-*)

  bool operator==(const frame_allocator&) const = default;

  T* allocate(std::size_t count) {
    return static_cast<T*>(frame_cache::allocate(count * sizeof(T)));
  }
  void deallocate(T* block, std::size_t count) noexcept {
    frame_cache::release(block, count * sizeof(T));
  }
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
