#pragma once

// File reads and writes that leave nothing in the page cache.

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include <usbrdma/core/result.hpp>
#include <usbrdma/io/file.hpp>
#include <usbrdma/models/detail/names.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

/// What O_DIRECT needs addresses, offsets and lengths to be multiples of.
inline constexpr std::size_t disk_block = 4096;

using file_status = struct stat;

/// Changes when a file is written to or replaced.
inline std::uint64_t stamp_of(const file_status& status) {
  const std::array<std::int64_t, 6> facts{static_cast<std::int64_t>(status.st_ino),
                                          status.st_size,
                                          status.st_mtim.tv_sec,
                                          status.st_mtim.tv_nsec,
                                          status.st_ctim.tv_sec,
                                          status.st_ctim.tv_nsec};
  return digest_of(std::as_bytes(std::span(facts))).low;
}

/// Opens `path` without waiting for a writer, should it turn out to be a pipe.
inline descriptor open_path(const fs::path& path, int flags, mode_t mode = 0) {
  return descriptor(::open(path.c_str(), flags | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, mode));
}

/// Throws if the file has more than `limit` bytes. It blocks.
inline std::string read_small_file(const fs::path& path, std::size_t limit) {
  const descriptor in = open_path(path, O_RDONLY);
  if (!in) throw path_failure("read", path);
  std::string text = read_to_end(in, limit, concat("cannot read ", quote_path(path)));
  if (text.size() > limit) throw path_failure("read", path, EFBIG);
  return text;
}

/// A file whose contents do not stay in the page cache: they bypass it, or, where O_DIRECT is
/// refused, are dropped from it after each call.
class uncached_file {
 public:
  uncached_file(context& ctx, descriptor opened, const fs::path& name, bool try_direct = true)
      : file_(ctx, opened.release(), name) {
    direct_ = try_direct && ::fcntl(handle(), F_SETFL, O_DIRECT) == 0;
    if (!direct_) use_page_cache();
  }

  /// Reads `size` bytes from `offset`, or fewer where the file ends, and returns where in `buffer`
  /// they lie. `buffer` is aligned, and has room for every block that they touch.
  task<bytes> read(bytes buffer, std::uint64_t offset, std::size_t size) {
    const std::size_t lead = offset % disk_block;
    const bytes blocks = buffer.first(round_up(lead + size, disk_block));
    const bool was_direct = direct_;
    result<std::size_t> count = co_await attempt(file_.read(blocks, offset - lead));
    if (was_direct && refuses_direct(count.code())) {
      count = co_await attempt(file_.read(blocks, offset - lead));
    }
    if (!direct_) drop(offset - lead, blocks.size());
    co_return buffer.subspan(lead, std::clamp(count.value(), lead, lead + size) - lead);
  }

  /// Writes the first `size` bytes of the aligned `buffer` at the aligned `offset`. It may pad them
  /// to a whole block, in the buffer and in the file.
  task<> write(bytes buffer, std::uint64_t offset, std::size_t size) {
    if (direct_) {
      const bytes blocks = buffer.first(round_up(size, disk_block));
      std::ranges::fill(blocks.subspan(size), std::byte{0});
      const result<> outcome = co_await attempt(file_.write(blocks, offset));
      if (!refuses_direct(outcome.code())) co_return outcome.value();
    }
    co_await file_.write(buffer.first(size), offset);
    co_await file_.sync();  // Dirty pages cannot be dropped.
    drop(offset, round_up(size, disk_block));
  }

  task<> sync() const { return file_.sync(); }
  int handle() const noexcept { return file_.native_handle(); }

  file_status status() const {
    file_status facts{};
    check(::fstat(handle(), &facts), "fstat");
    return facts;
  }

 private:
  /// Some file systems accept the flag, and then refuse the call.
  bool refuses_direct(std::error_code outcome) {
    if (outcome != std::errc::invalid_argument) return false;
    use_page_cache();
    return true;
  }

  void use_page_cache() {
    direct_ = false;
    check(::fcntl(handle(), F_SETFL, 0), "fcntl");
    // Pages that were read ahead would be left behind. Advice that is not taken does no harm.
    static_cast<void>(::posix_fadvise(handle(), 0, 0, POSIX_FADV_RANDOM));
  }

  void drop(std::uint64_t offset, std::size_t size) const {
    static_cast<void>(::posix_fadvise(handle(), static_cast<off_t>(offset),
                                      static_cast<off_t>(size), POSIX_FADV_DONTNEED));
  }

  file file_;
  bool direct_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
