// What the two sides of `usbrdma bench` say to each other.
//
// The client sends a `plan` and gets an `answer`. A warm-up and a timed phase follow. In each,
// `depth` slots run side by side, each with a buffer and a tag of its own, until the client sends
// an empty message on every slot. The server ends the phase with its `tally`.
#pragma once

#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <usbrdma/usbrdma.hpp>

#include "pattern.hpp"

namespace ur = usbrdma;

namespace cli::bench {

inline constexpr std::uint32_t protocol_version = 1;
inline constexpr std::uint32_t deepest = 4096;
inline constexpr int phases = 2;

enum class operation : std::uint32_t { send, write, read, pingpong, rate };

struct plan {
  std::uint32_t version = protocol_version;
  operation op = operation::send;
  std::uint64_t size = 0;
  std::uint32_t depth = 0;
  std::uint32_t verify_all = 0;
};

enum class verdict : std::uint64_t { accepted, unknown_version, malformed, too_large };

inline const char* explain(verdict refusal) {
  switch (refusal) {
    case verdict::unknown_version: return "the two sides run different versions of usbrdma bench";
    case verdict::too_large: return "--size times --depth exceeds the listener's --max-memory";
    default: return "the request is malformed";
  }
}

struct answer {
  verdict outcome = verdict::accepted;
  ur::remote<std::byte> memory;
};

struct tally {
  std::uint64_t operations = 0;
  std::uint64_t wrong = 0;
};

/// Reads start at this many different offsets in turn, so that no two in a row bring the same
/// bytes.
inline constexpr std::uint64_t read_offsets = 61;
inline constexpr std::uint64_t alignment = 128;

inline std::uint64_t slot_stride(const plan& work) {
  return (work.size + alignment - 1) / alignment * alignment;
}

/// Enough for every slot's buffer, or for the reads' source.
inline std::uint64_t memory_needed(const plan& work) {
  return work.depth * slot_stride(work) + read_offsets * alignment;
}

/// Whether `memory_needed` is within `limit`, for any plan whose depth is not zero.
inline bool fits_in(const plan& work, std::uint64_t limit) {
  return work.size <= limit / work.depth && memory_needed(work) <= limit;
}

inline std::uint64_t half_of_the_memory() {
  return static_cast<std::uint64_t>(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE)) / 2;
}

/// What reads find in the server's memory.
inline pattern read_source() { return {deepest, 0}; }

/// One of the streams of operations that run side by side.
struct slot {
  slot(const plan& work, std::uint32_t number, ur::region<std::byte>& memory)
      : index(number),
        tag(number + 1),
        offset(number * slot_stride(work)),
        buffer(memory.slice(offset, work.size)),
        verify_all(work.verify_all != 0) {}

  /// The first message and one in 64 are checked whole. Slots take turns, to spread the cost.
  pattern::cover coverage() const {
    const bool whole = verify_all || message == 0 || (message + 17ULL * index) % 64 == 0;
    return whole ? pattern::cover::whole : pattern::cover::sampled;
  }

  pattern contents() const { return {index, message, coverage()}; }

  std::uint32_t index;
  ur::tag tag;
  std::size_t offset;
  std::span<std::byte> buffer;
  bool verify_all;
  std::uint64_t message = 0;
};

inline std::vector<slot> make_slots(const plan& work, ur::region<std::byte>& memory) {
  std::vector<slot> slots;
  slots.reserve(work.depth);
  for (std::uint32_t number = 0; number < work.depth; ++number) {
    slots.emplace_back(work, number, memory);
  }
  return slots;
}

}  // namespace cli::bench
