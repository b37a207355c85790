#include "channel/allocations.hpp"

#include <atomic>
#include <cstdlib>
#include <new>

namespace {

std::atomic<std::ptrdiff_t> allocations_made = 0;
std::atomic<std::ptrdiff_t> allocations_freed = 0;

// Relaxed, or the counting would order threads and hide their races from TSan.
void add_one(std::atomic<std::ptrdiff_t>& count) { count.fetch_add(1, std::memory_order_relaxed); }

}  // namespace

std::ptrdiff_t test::total_allocations() { return allocations_made; }
std::ptrdiff_t test::live_allocations() { return allocations_made - allocations_freed; }

#ifdef __has_feature
#if __has_feature(thread_sanitizer)
#define HAS_ALLOCATION_HOOKS
#endif
#endif

// Clang's TSan does not let a program replace `operator new`, and calls these instead.
#ifdef HAS_ALLOCATION_HOOKS
extern "C" void __sanitizer_malloc_hook(const volatile void* /*memory*/, std::size_t /*size*/) {
  add_one(allocations_made);
}

extern "C" void __sanitizer_free_hook(const volatile void* /*memory*/) {
  add_one(allocations_freed);
}
#else
// NOLINTBEGIN(*-no-malloc)
[[gnu::noinline]] void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
  add_one(allocations_made);
  return std::malloc(size == 0 ? 1 : size);
}

[[gnu::noinline]] void operator delete(void* memory) noexcept {
  if (memory != nullptr) add_one(allocations_freed);
  std::free(memory);
}
// NOLINTEND(*-no-malloc)

void* operator new(std::size_t size) {
  void* memory = ::operator new(size, std::nothrow);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

void* operator new[](std::size_t size) { return ::operator new(size); }
void operator delete(void* memory, std::size_t /*size*/) noexcept { ::operator delete(memory); }
void operator delete[](void* memory) noexcept { ::operator delete(memory); }
void operator delete[](void* memory, std::size_t /*size*/) noexcept { ::operator delete(memory); }
#endif
