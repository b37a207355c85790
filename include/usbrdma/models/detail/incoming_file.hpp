#pragma once

// Receives one file: reuses what is on disk, writes a partial file, and renames it when whole.

#include <sys/file.h>

#include <cstdio>
#include <optional>
#include <vector>

#include <usbrdma/models/detail/manifest.hpp>
#include <usbrdma/models/detail/uncached_file.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

/// A file at the target while its chunks come in.
///
/// The *old* file, which has the final name, is only ever read. New contents go to the *partial*
/// file, which takes that name once it is whole and synced. Nothing records what a partial file
/// holds: a later run hashes it, so no crash can leave a record that is wrong. While every chunk
/// matches the old file there is no partial one, and if that lasts, nothing is written at all.
class incoming_file : immovable {
 public:
  /// A chunk that is right in the old file, and has not been copied from it.
  struct kept_chunk {
    chunk extent;
    digest hash;
  };

  /// With `rewrite`, even an old file that is right is replaced.
  incoming_file(context& ctx, fs::path path, const entry& wanted, bool rewrite)
      : ctx_(&ctx),
        path_(std::move(path)),
        wanted_(&wanted),
        mode_(wanted.kind == entry_kind::program ? 0777 : 0666),
        unsettled_(wanted.chunks()) {
    if (descriptor opened = open_path(path_, O_RDONLY)) {
      old_.emplace(ctx, std::move(opened), path_);
      const file_status status = old_->status();
      old_size_ = static_cast<std::uint64_t>(status.st_size);
      mode_ = status.st_mode & ACCESSPERMS;
    }
    resumed_ = ::access(partial_path(path_).c_str(), F_OK) == 0;
    if (rewrite || resumed_ || !old_ || old_size_ != wanted.size) open_partial();
  }

  const fs::path& path() const noexcept { return path_; }

  /// What the old file has in the chunk's place, if anything.
  task<std::optional<bytes>> read_old(chunk extent, bytes buffer) {
    if (!old_ || extent.offset + extent.size > old_size_) co_return std::nullopt;
    co_return co_await read_whole(*old_, extent, buffer);
  }

  /// The same for what an earlier run left in the partial file.
  task<std::optional<bytes>> read_partial(chunk extent, bytes buffer) {
    if (!resumed_) co_return std::nullopt;
    co_return co_await read_whole(*partial_, extent, buffer);
  }

  task<> write(chunk extent, bytes buffer) {
    if (!partial_) open_partial();
    if (extent.size > 0) co_await partial_->write(buffer, extent.offset, extent.size);
    unsynced_ += extent.size;
    if (unsynced_ < sync_interval || syncing_) co_return;
    unsynced_ = 0;
    syncing_ = true;
    co_await partial_->sync();
    syncing_ = false;
  }

  /// Takes a chunk that `read_old` put in `buffer`, and that proved right.
  task<> keep(chunk extent, digest hash, bytes buffer) {
    if (partial_) co_return co_await write(extent, buffer);
    kept_.push_back({extent, hash});
  }

  /// A kept chunk that has to be copied after all, since another one differed.
  std::optional<kept_chunk> next_to_copy() {
    if (!partial_ || kept_.empty()) return std::nullopt;
    const kept_chunk next = kept_.back();
    kept_.pop_back();
    return next;
  }

  /// Called once for each chunk, when it is stored and there is nothing left to copy. The last call
  /// renames the partial file into place.
  task<> settle() {
    if (--unsettled_ > 0 || !partial_) co_return;
    ensure(kept_.empty(), "every chunk is in a file before it is renamed");
    if (partial_->status().st_size != size()) resize(size());
    co_await partial_->sync();
    if (!rename_deferred_) rename_into_place();
  }

  /// Leaves it to the caller to call `rename_into_place`, once all chunks are settled.
  void defer_rename() noexcept { rename_deferred_ = true; }

  void rename_into_place() {
    if (!partial_) return;
    if (::rename(partial_path(path_).c_str(), path_.c_str()) != 0) {
      throw path_failure("replace", path_);
    }
    // Set the mode last: a read-only partial file could not be resumed. Some file systems have no
    // permissions.
    if (old_) static_cast<void>(::fchmod(partial_->handle(), mode_));
  }

 private:
  /// A disk with a large write cache, as virtual ones have, can do nothing else while it empties
  /// it. The chunks in flight hide many short pauses, but not one long one at the end of each file.
  static constexpr std::uint64_t sync_interval = 16 << 20;

  off_t size() const noexcept { return static_cast<off_t>(wanted_->size); }

  static task<std::optional<bytes>> read_whole(uncached_file& from, chunk extent, bytes buffer) {
    const result<bytes> data = co_await attempt(from.read(buffer, extent.offset, extent.size));
    // A bad sector, or a file system's own failed checksum, is damage like any other.
    if (data.code() == std::errc::io_error || data.value().size() != extent.size) {
      co_return std::nullopt;
    }
    co_return data.value();
  }

  void open_partial() {
    const fs::path path = partial_path(path_);
    descriptor opened = open_path(path, O_RDWR | O_CREAT | O_NOFOLLOW, mode_ | S_IRUSR | S_IWUSR);
    if (!opened) throw path_failure("write", path_);
    claim(opened, path);
    partial_.emplace(*ctx_, std::move(opened), path_);
    reserve(path);
  }

  void claim(const descriptor& opened, const fs::path& path) const {
    // A file system without locks gives another error, and goes unprotected.
    const bool busy = ::flock(opened.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    // The process that had the lock may have finished, and renamed the file, since it was opened.
    file_status ours{};
    file_status named{};
    check(::fstat(opened.get(), &ours), "fstat");
    if (busy || ::lstat(path.c_str(), &named) != 0 || named.st_ino != ours.st_ino) {
      throw error(std::make_error_code(std::errc::device_or_resource_busy),
                  concat("another transfer is writing ", quote_path(path_)));
    }
    if (!S_ISREG(ours.st_mode) || ours.st_nlink != 1) {
      throw error(errc::access_denied,
                  concat(quote_path(path), " is not a file that a transfer left. Remove it."));
    }
  }

  /// Claims the space now, which also lets direct writes run side by side, as appends cannot.
  void reserve(const fs::path& path) {
    const auto blocks = static_cast<off_t>(round_up(wanted_->size, disk_block));
    if (resumed_) resize(blocks);
    if (wanted_->chunks() == 1 || ::fallocate(partial_->handle(), 0, 0, blocks) == 0) return;
    if (errno == EOPNOTSUPP || errno == ENOSYS || errno == EINVAL) return resize(blocks);
    const int number = errno;
    if (!resumed_) static_cast<void>(::unlink(path.c_str()));  // It holds nothing but space.
    partial_.reset();
    throw path_failure("make room for", path_, number);
  }

  void resize(off_t length) const {
    if (::ftruncate(partial_->handle(), length) != 0) throw path_failure("write", path_);
  }

  context* ctx_;
  fs::path path_;
  const entry* wanted_;
  mode_t mode_;
  std::optional<uncached_file> old_;
  std::uint64_t old_size_ = 0;
  std::optional<uncached_file> partial_;
  bool resumed_ = false;
  std::vector<kept_chunk> kept_;
  std::uint64_t unsettled_;
  std::uint64_t unsynced_ = 0;
  bool syncing_ = false;
  bool rename_deferred_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
