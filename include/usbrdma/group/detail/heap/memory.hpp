#pragma once

// One rank's part of a symmetric heap, and the requests that other ranks make of it. No I/O.

#include <atomic>
#include <cstdint>
#include <cstring>
#include <map>
#include <type_traits>

#include <usbrdma/core/error.hpp>
#include <usbrdma/memory/region.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Ranks compare it when they open a heap.
inline constexpr std::uint64_t heap_version = 1;

/// The most data that travels inside a request. More goes by a one-sided write.
inline constexpr std::size_t heap_inline_limit = 16 * 1024;

/// A position in an array, valid on any rank. Array numbers are never 0, and never reused.
struct heap_place {
  std::uint64_t array = 0;
  std::uint64_t offset = 0;
};

/// A new array's number, and this rank's copy of it.
struct heap_array {
  std::uint64_t number;
  bytes local;
};

enum class heap_atomic : std::uint8_t { none, swap, add, compare_swap };

/// The target stores the data that follows the request, then performs the atomic, then wakes those
/// who wait, then replies. Each step is optional, and every operation is a combination of them.
struct heap_request {
  heap_place data;
  heap_place word;
  std::uint64_t operand = 0;
  std::uint64_t expected = 0;
  std::uint64_t reply_id = 0;  ///< Zero for no reply.
  heap_atomic atomic = heap_atomic::none;
  std::uint8_t word_size = 0;
  std::uint8_t unused[6]{};
};

struct heap_reply {
  std::uint64_t id = 0;
  std::uint64_t value = 0;
};

static_assert(sizeof(heap_request) == 64 && std::has_unique_object_representations_v<heap_request>);

class heap_memory {
 public:
  bytes add(std::uint64_t array, region<std::byte> memory) {
    return arrays_.emplace(array, std::move(memory)).first->second;
  }

  void remove(std::uint64_t array) { arrays_.erase(array); }

  /// The place of `local`, which claims to lie in `array`.
  heap_place locate(std::uint64_t array, const_bytes local) const {
    if (const auto found = arrays_.find(array); found != arrays_.end()) {
      const std::uint64_t offset = reinterpret_cast<std::uintptr_t>(local.data()) -
                                   reinterpret_cast<std::uintptr_t>(found->second.data());
      if (fits(offset, local.size(), found->second.size())) return {array, offset};
    }
    throw error(errc::invalid_argument, "the symmetric array was freed, or is not of this heap");
  }

  /// Returns what the atomic's word held. A request that is refused changes nothing.
  std::uint64_t apply(const heap_request& request, const_bytes data) {
    const bool has_atomic = request.atomic != heap_atomic::none;
    if (has_atomic && (request.atomic > heap_atomic::compare_swap ||
                       (request.word_size != 4 && request.word_size != 8) ||
                       request.word.offset % request.word_size != 0)) {
      throw error(errc::protocol_error, "a request to the symmetric heap has a malformed atomic");
    }
    std::byte* word = has_atomic ? resolve(request.word, request.word_size) : nullptr;
    if (!data.empty()) std::memmove(resolve(request.data, data.size()), data.data(), data.size());
    if (!has_atomic) return 0;
    return request.word_size == 4 ? perform<std::uint32_t>(request, word)
                                  : perform<std::uint64_t>(request, word);
  }

  std::byte* resolve(heap_place place, std::size_t size) {
    const auto found = arrays_.find(place.array);
    if (found == arrays_.end() || !fits(place.offset, size, found->second.size())) {
      throw error(errc::protocol_error, "a request reaches outside the symmetric heap");
    }
    return found->second.data() + place.offset;
  }

 private:
  // The loop is the only writer, but another thread may be watching a signal.
  template <class Word>
  static Word perform(const heap_request& request, std::byte* address) {
    const std::atomic_ref word(*reinterpret_cast<Word*>(address));
    const auto operand = static_cast<Word>(request.operand);
    if (request.atomic == heap_atomic::add) return word.fetch_add(operand);
    if (request.atomic == heap_atomic::swap) return word.exchange(operand);
    auto before = static_cast<Word>(request.expected);
    word.compare_exchange_strong(before, operand);
    return before;
  }

  std::map<std::uint64_t, region<std::byte>> arrays_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
