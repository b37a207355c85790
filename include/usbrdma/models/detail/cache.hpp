#pragma once

// A model cache that several processes share: its place, its size, locking and eviction.

#include <fcntl.h>

#include <algorithm>
#include <chrono>
#include <vector>

#include <usbrdma/io/detail/loop/sleep.hpp>
#include <usbrdma/models/detail/cache_entry.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

inline fs::path cache_or_default(const fs::path& given) {
  return given.empty() ? user_cache_folder() / "usbrdma/models" : given;
}

inline bool means_read_only(std::error_code code) {
  return code == std::errc::read_only_file_system || code == std::errc::permission_denied ||
         code == std::errc::operation_not_permitted;
}

/// Where a cache remembers its size: one line, "usbrdma-size-v1", a space, and a number of bytes.
class cache_size_file {
 public:
  explicit cache_size_file(const fs::path& cache) : path_(cache / "usbrdma.size") {}

  /// Zero if there is none.
  std::uint64_t read() const {
    if (::access(path_.c_str(), F_OK) != 0) return 0;
    const std::string text = read_small_file(path_, disk_block);
    if (text.starts_with(heading)) {
      const std::string_view digits = trim(std::string_view(text).substr(heading.size()));
      if (const std::optional<std::uint64_t> size = parse_number<std::uint64_t>(digits))
        return *size;
    }
    log(log_level::warn, quote_path(path_), " is damaged or of a later version, and is ignored");
    return 0;
  }

  /// Needs the `accounting` lock.
  void write(std::uint64_t size) const { replace_file(path_, concat(heading, size, "\n")); }

 private:
  static constexpr std::string_view heading = "usbrdma-size-v1 ";

  fs::path path_;
};

/// One user's locks on a cache. They are bytes of one file, which is never removed, and the kernel
/// lets go of them however their holder ends.
class cache_locks {
 public:
  enum class mode : short { shared = F_RDLCK, exclusive = F_WRLCK, none = F_UNLCK };

  /// Held while space is counted, freed and reserved.
  static constexpr off_t accounting = 0;
  /// Held by the one pull that may change an entry.
  static off_t fetching(const cache_entry& entry) {
    return static_cast<off_t>(entry.key() >> 3) * 2 + 1;
  }
  /// Shared by all who pull or hold an entry. Eviction takes it exclusively.
  static off_t in_use(const cache_entry& entry) { return fetching(entry) + 1; }

  explicit cache_locks(const fs::path& cache) : path_(cache / "usbrdma.lock") {
    file_ = open_path(path_, O_RDWR | O_CREAT | O_NOFOLLOW, 0666);
    if (file_) return;
    read_only_ = path_failure("write", path_);
    if (!means_read_only(read_only_->code())) throw error(*read_only_);
    file_ = open_path(path_, O_RDONLY | O_NOFOLLOW);
    if (!file_ && errno != ENOENT) throw path_failure("read", path_);
  }

  /// Why this user cannot change the cache, if so. Its locks then keep out only those who can.
  const std::optional<error>& read_only() const noexcept { return read_only_; }

  bool try_set(off_t lock, mode wanted) const {
    if (!file_) return true;
    if (read_only_ && wanted == mode::exclusive) wanted = mode::shared;
    struct flock range{};
    range.l_type = static_cast<short>(wanted);
    range.l_start = lock;
    range.l_len = 1;
    if (::fcntl(file_.get(), F_OFD_SETLK, &range) == 0) return true;
    if (errno == EAGAIN || errno == EACCES) return false;
    throw path_failure("lock", path_);
  }

  /// Polls, because a wait inside the kernel could not be cancelled.
  task<> acquire(off_t lock, mode wanted) const {
    while (!try_set(lock, wanted)) co_await sleep(std::chrono::milliseconds(20));
  }

  void release(off_t lock) const { ensure(try_set(lock, mode::none), "a lock can be let go of"); }

 private:
  fs::path path_;
  descriptor file_;
  std::optional<error> read_only_;
};

/// What a model takes in a cache.
struct footprint {
  std::uint64_t size = 0;
  /// While a file is replaced, its old contents take room on the disk too. These are the sizes of
  /// the largest file that will be replaced, and of the largest that may be.
  std::uint64_t sure_overlap = 0;
  std::uint64_t likely_overlap = 0;
};

/// Evicts the least recently used models until another fits, both in the cache's size and on its
/// disk. If that cannot be done it evicts none. It blocks, and needs the `accounting` lock.
class evictor {
 public:
  evictor(fs::path cache, std::uint64_t capacity)
      : cache_(std::move(cache)), capacity_(capacity), locks_(cache_) {}

  void make_room(const cache_entry& incoming, const std::string& name, footprint need) && {
    find_candidates(incoming);
    std::uint64_t on_disk = free_space(cache_) + incoming.bytes_on_disk();
    std::uint64_t at_best = on_disk;
    for (const candidate& each : candidates_) at_best += each.entry.bytes_on_disk();
    const bool roomy = need.size + need.likely_overlap <= at_best;
    const std::uint64_t peak = need.size + (roomy ? need.likely_overlap : need.sure_overlap);
    std::size_t victims = 0;
    for (; reserved_ + need.size > capacity_ || peak > on_disk; ++victims) {
      if (victims == candidates_.size()) throw no_room(name, need.size, peak, on_disk);
      reserved_ -= candidates_[victims].size;
      on_disk += candidates_[victims].entry.bytes_on_disk();
    }
    for (const candidate& spared : std::span(candidates_).subspan(victims)) {
      locks_.release(cache_locks::in_use(spared.entry));
    }
    for (const candidate& victim : std::span(candidates_).first(victims)) {
      log(log_level::info, "evicting ", quote_path(victim.entry.files().parent_path()));
      victim.entry.remove();
    }
  }

 private:
  struct candidate {
    cache_entry entry;
    std::uint64_t size;
    fs::file_time_type last_use;
  };

  void find_candidates(const cache_entry& incoming) {
    for (const cache_entry& entry : cache_entry::all_in(cache_)) {
      if (entry.key() == incoming.key()) continue;
      // A model that is still on its way counts in full.
      const std::optional<cache_record> record = entry.read();
      const std::uint64_t size = record ? record->list.bytes() : entry.bytes_on_disk();
      reserved_ += size;
      if (claim(entry)) candidates_.push_back({entry, size, entry.last_use()});
    }
    std::ranges::sort(candidates_, {}, &candidate::last_use);
  }

  /// Takes the lock before it checks the pin, since a process holds that lock while it pins.
  bool claim(const cache_entry& entry) const {
    if (!locks_.try_set(cache_locks::in_use(entry), cache_locks::mode::exclusive)) return false;
    if (!entry.is_pinned()) return true;
    locks_.release(cache_locks::in_use(entry));
    return false;
  }

  error no_room(const std::string& name, std::uint64_t size, std::uint64_t peak,
                std::uint64_t on_disk) const {
    std::string why = concat(quote(name), " needs ");
    if (reserved_ + size > capacity_) {
      why += concat(mebibytes(size), ", and the cache's size is ", capacity_ >> 20, " MiB");
    } else {
      why += concat(mebibytes(peak), ", and the cache's disk has room for ", on_disk >> 20, " MiB");
    }
    if (reserved_ > 0) {
      why += concat(". Models that are pinned or in use take ", mebibytes(reserved_));
    }
    return {std::make_error_code(std::errc::no_space_on_device), why};
  }

  fs::path cache_;
  std::uint64_t capacity_;
  cache_locks locks_;
  std::uint64_t reserved_ = 0;
  std::vector<candidate> candidates_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
