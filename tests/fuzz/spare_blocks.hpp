#pragma once

#include <malloc.h>

#include <array>
#include <cstdlib>
#include <new>
#include <utility>

// Under AddressSanitizer, mapping an engine's rings anew for each input would take most of a
// fuzzer's time. So large arrays are kept for the next one, with their red zones. A program
// includes this once.
namespace fuzz {

inline constexpr std::size_t large_block = std::size_t{128} << 10;
inline std::array<void*, 16> spare_blocks{};

}  // namespace fuzz

// NOLINTBEGIN(misc-definitions-in-headers): a replacement must not be inline.
void* operator new[](std::size_t size) {
  for (void*& spare : fuzz::spare_blocks) {
    if (size >= fuzz::large_block && spare != nullptr && ::malloc_usable_size(spare) == size)
      return std::exchange(spare, nullptr);
  }
  if (void* fresh = std::malloc(size)) return fresh;
  throw std::bad_alloc();
}

void operator delete[](void* memory) noexcept {
  for (void*& spare : fuzz::spare_blocks) {
    if (spare == nullptr && ::malloc_usable_size(memory) >= fuzz::large_block) {
      spare = memory;
      return;
    }
  }
  std::free(memory);
}

void operator delete[](void* memory, std::size_t /*size*/) noexcept { operator delete[](memory); }
// NOLINTEND(misc-definitions-in-headers)
