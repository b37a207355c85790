#pragma once

// The memfd in which a context publishes its status, for other processes to find in /proc/PID/fd.

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include <usbrdma/core/detail/siphash.hpp>
#include <usbrdma/core/log.hpp>
#include <usbrdma/io/detail/descriptor.hpp>
#include <usbrdma/memory/detail/mapping.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class event_loop;

/// Holds one record, for a reader that never waits for the writer.
///
/// An update replaces the older of two copies, and a reader takes the newer of those whose checksum
/// is right. So a writer that stops in mid-update leaves the record before readable. A slot of
/// zeros holds an empty record.
class status_slot {
 public:
  static constexpr std::size_t capacity = 4096 - (3 * sizeof(std::uint64_t));

  /// `sequence` counts the updates of this slot, from 1.
  void write(std::uint64_t sequence, std::string_view record) noexcept {
    ensure(record.size() <= capacity, "a status record fits its slot");
    copy& older = copies_[sequence % 2];
    older.sequence = sequence;
    older.size = record.size();
    record.copy(reinterpret_cast<char*>(older.words.data()), record.size());
    older.checksum = older.expected_checksum();
  }

  /// Call it on a private copy of the slot. Nothing, if neither of its copies is whole.
  std::optional<std::string_view> read() const noexcept {
    const copy* newest = nullptr;
    for (const copy& each : copies_) {
      if (each.is_whole() && (newest == nullptr || each.sequence > newest->sequence))
        newest = &each;
    }
    if (newest == nullptr) return std::nullopt;
    return std::string_view(reinterpret_cast<const char*>(newest->words.data()), newest->size);
  }

 private:
  struct copy {
    std::uint64_t expected_checksum() const noexcept {
      if (sequence == 0 && size == 0) return 0;
      return siphash({sequence, size}, std::span(words).first((size + 7) / 8));
    }

    bool is_whole() const noexcept { return size <= capacity && checksum == expected_checksum(); }

    std::uint64_t checksum;
    std::uint64_t sequence;
    std::uint64_t size;
    std::array<std::uint64_t, capacity / 8> words;
  };

  std::array<copy, 2> copies_;
};

/// An array of slots that only grows, in a memfd named "usbrdma-status:VERSION:PID". Each loop has
/// its own, so contexts and copies of the library in one process share nothing.
///
/// A process never fails for its status: what cannot be published is left out, with a warning.
class status_file : immovable {
 public:
  static constexpr std::string_view name_prefix = "usbrdma-status:";
  /// Of the slots and their records. Fields may be added at a record's end without changing it.
  static constexpr unsigned version = 1;
  static constexpr std::size_t max_slots = 1 + 1024;

  [[gnu::cold]] explicit status_file(event_loop& /*loop*/) {
    if (!is_wanted()) return;
    try {
      open();
      grow_to(2);
    } catch (const error& failure) {
      file_ = {};
      announce("`usbrdma status` will not show this process: ", failure.what());
    }
  }

  /// Zero if nothing is published.
  std::size_t size() const noexcept { return sequences_.size(); }

  /// Adds slots, unless there can be no more.
  [[gnu::cold]] void grow() {
    if (size() == 0 || size() == max_slots || has_failed_to_grow_) return;
    try {
      grow_to(std::min(2 * size(), max_slots));
    } catch (const error& failure) {
      has_failed_to_grow_ = true;
      announce("`usbrdma status` will not show every channel: ", failure.what());
    }
  }

  /// It makes no system call. In a forked child, which lacks the mapping, it does nothing.
  void write(std::size_t slot, std::string_view record) noexcept {
    if (file_.was_closed_by_fork()) return;
    reinterpret_cast<status_slot*>(slots_.pages().data())[slot].write(++sequences_[slot], record);
  }

 private:
  static bool is_wanted() {
    const std::string_view value = variable("USBRDMA_STATUS").value_or("on");
    if (value == "on" || value == "1") return true;
    if (value == "off" || value == "0") return false;
    throw error(errc::invalid_argument,
                concat("USBRDMA_STATUS is ", quote(value), ": use on or off"));
  }

  void open() {
    const std::string name = concat(name_prefix, version, ":", ::getpid());
    file_ = descriptor::closed_on_fork([&name] {
      return check(::memfd_create(name.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING), "memfd_create");
    });
    check(::fchmod(file_.get(), S_IRUSR), "fchmod");
    // Otherwise whoever truncated it would kill this process by SIGBUS.
    check(::fcntl(file_.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL), "sealing a memfd");
  }

  void grow_to(std::size_t count) {
    const std::size_t length = count * sizeof(status_slot);
    rlimit file_size{};
    check(::getrlimit(RLIMIT_FSIZE, &file_size), "getrlimit");
    // The kernel would answer with SIGXFSZ.
    if (length > file_size.rlim_cur) throw error(errc::limit_exceeded, "`ulimit -f` is too low");
    // Allocating the pages now turns a shortage into an error, where later it would be SIGBUS.
    while (::fallocate(file_.get(), 0, 0, static_cast<off_t>(length)) != 0) {
      if (errno != EINTR) throw system_failure(errno, "fallocate");
    }
    void* const at = ::mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), 0);
    if (at == MAP_FAILED) throw system_failure(errno, "mmap");
    mapping wider({static_cast<std::byte*>(at), length});
    check(::madvise(at, length, MADV_DONTFORK), "madvise");
    sequences_.resize(count);
    slots_ = std::move(wider);
  }

  descriptor file_;
  mapping slots_;
  std::vector<std::uint64_t> sequences_;
  bool has_failed_to_grow_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
