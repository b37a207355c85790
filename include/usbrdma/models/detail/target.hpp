#pragma once

// The destination of a model's copy: its paths, and the checks made before anything is written.

#include <sys/file.h>
#include <sys/statvfs.h>

#include <chrono>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include <usbrdma/models/detail/incoming_file.hpp>
#include <usbrdma/models/detail/links.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

inline std::string mebibytes(std::uint64_t size) {
  return concat(round_up(size, 1 << 20) >> 20, " MiB");
}

/// The bytes that can still be written to the file system of `path`, which exists.
inline std::uint64_t free_space(const fs::path& path) {
  struct statvfs disk{};
  if (::statvfs(path.c_str(), &disk) != 0) throw path_failure("examine", path);
  if (disk.f_blocks == 0) return std::numeric_limits<std::int64_t>::max();  // Not reported.
  return std::uint64_t{disk.f_bavail} * disk.f_frsize;
}

inline void make_folders(const fs::path& path) {
  std::error_code failure;
  fs::create_directories(path, failure);
  if (failure) throw path_failure("make the folder", path, failure.value());
}

/// Makes the names in a folder durable. It blocks.
inline void sync_folder(const fs::path& path) {
  const descriptor folder = open_path(path, O_RDONLY | O_DIRECTORY);
  // EINVAL and EROFS come from file systems that have nothing to sync.
  if (folder && (::fsync(folder.get()) == 0 || errno == EINVAL || errno == EROFS)) return;
  throw path_failure("sync", path);
}

/// Where the copy of a model goes.
class target {
 public:
  /// A folder becomes `path`. So does a file, unless `path` is a folder or ends in a slash: then it
  /// goes inside. It blocks, refuses what cannot work before it changes anything, and makes
  /// folders.
  target(context& ctx, const manifest& list, const fs::path& path, bool follow_links = false)
      : ctx_(&ctx), list_(&list), follow_links_(follow_links) {
    if (path.empty()) throw path_failure("write", path, ENOENT);
    place(path);
    std::error_code failure;
    folder_ = fs::weakly_canonical(fs::current_path(failure) / folder_, failure);
    if (failure) throw path_failure("examine", path, failure.value());
    if (!folder_.has_filename()) folder_ = folder_.parent_path();
    for (const auto& [device, need] : inspect()) check_room(need);
    make_folders(folder_);
    one_at_a_time_ |= free_space(folder_) < list.bytes() + (list.files() * disk_block);
    for (const entry& each : list.entries) {
      if (each.is_folder()) make_folders(path_of(each));
      if (each.alias) aliases_.emplace_back(&each, *each.alias);
    }
    std::ranges::sort(aliases_, {}, [&](auto& each) {
      return std::pair(list.depth_of(*each.first), each.first);
    });
  }

  /// The folder, or the file that was named.
  fs::path path() const {
    return list_->is_folder() ? folder_ : path_of(*list_->find(list_->named_file));
  }

  /// The size of the files that are known to be absent or unfinished.
  std::uint64_t bytes_missing() const noexcept { return missing_; }

  /// Whether each file must be renamed into place before the next is opened. The next may need the
  /// space that the rename frees, or a link to a folder may give one file two names.
  bool one_at_a_time() const noexcept { return one_at_a_time_; }

  /// Files are asked for in order, and stay open while any of their chunks is in flight.
  std::shared_ptr<incoming_file> file_at(std::uint32_t index) {
    if (latest_ && latest_index_ == index) return latest_;
    latest_.reset();  // It keeps the replaced file open, which holds disk space.
    const entry& wanted = list_->entries[index];
    latest_ = std::make_shared<incoming_file>(*ctx_, path_of(wanted), wanted,
                                              unsafe_links_.contains(&wanted));
    latest_index_ = index;
    if (refs_.size() < max_deferred_refs && is_ref(index)) {
      latest_->defer_rename();
      refs_.push_back(latest_);
    }
    return latest_;
  }

  /// Makes the remaining aliases, up to one that has to be a copy because the file system has
  /// no links, and returns that one. All the other files are in place. It blocks.
  const entry* link_aliases() {
    latest_.reset();
    while (aliases_made_ < aliases_.size()) {
      const auto [name, alias] = aliases_[aliases_made_++];
      const fs::path file = path_of(list_->entries[alias.file]);
      if (is_same_name(file, path_of(*name))) continue;
      if (!unsafe_links_.contains(name) && is_same_file(file, path_of(*name))) continue;
      if (!replace_with_link(alias.kind, file, path_of(*name))) return name;
    }
    return nullptr;
  }

  /// Opens the file that the alias last returned by `link_aliases` is to be a copy of.
  uncached_file open_original() const {
    const fs::path path = path_of(list_->entries[aliases_.at(aliases_made_ - 1).second.file]);
    descriptor opened = open_path(path, O_RDONLY);
    if (!opened) throw path_failure("read", path);
    return {*ctx_, std::move(opened), path};
  }

  /// Checks the aliases, which are all made, and then renames the refs into place. It blocks.
  void finish() {
    for (const auto& [name, alias] : aliases_) {
      const fs::path path = path_of(*name);
      const fs::path file = path_of(list_->entries[alias.file]);
      if (is_same_file(file, path)) continue;
      const std::optional<file_status> copy = status_of(path, false);
      if (copy && S_ISREG(copy->st_mode) && std::cmp_equal(copy->st_size, name->size)) continue;
      throw error(errc::corrupt_data, concat(quote_path(path), " does not lead to ",
                                             quote_path(file), ". Remove it, and copy again."));
    }
    for (const std::shared_ptr<incoming_file>& ref : refs_) ref->rename_into_place();
    refs_.clear();
  }

  /// Makes the new names durable. It blocks.
  void sync_names() const {
    sync_folder(folder_);
    for (const entry& each : list_->entries) {
      if (each.is_folder()) sync_folder(path_of(each));
    }
  }

 private:
  static constexpr std::size_t max_deferred_refs = 64;  // Each stays open.
  static constexpr int max_hops = 40;                   // As in Linux.

  /// What the files that are sure to be written take of one file system.
  struct room {
    fs::path folder;
    std::int64_t growth = 0;
    std::int64_t peak = 0;
  };

  /// Whether a file is in a Hugging Face repository's `refs`, and no alias needs it. It names a
  /// snapshot, whose links must exist first.
  bool is_ref(std::uint32_t index) const {
    const entry& file = list_->entries[index];
    const std::size_t start = concat("/", file.name).find("/refs/");
    if (file.alias || start == std::string::npos) return false;
    return list_->find(file.name.substr(0, start) + "snapshots") != nullptr &&
           std::ranges::none_of(aliases_, [&](auto& each) { return each.second.file == index; });
  }

  void place(const fs::path& path) {
    std::error_code ignored;
    folder_ = path;
    if (list_->is_folder() || !path.has_filename() || fs::is_directory(path, ignored)) return;
    folder_ = path.parent_path();
    new_name_ = path.filename();
    const std::optional<shard_name> theirs = shard_name::parse(list_->named_file);
    if (!theirs) return;
    new_shards_ = shard_name::parse(new_name_);
    if (new_shards_ && new_shards_->count == theirs->count) return;
    throw error(errc::invalid_argument,
                concat(quote(list_->named_file), " is one of ", theirs->count, " shards, so ",
                       quote_path(path), " must be named like one, or end in a slash"));
  }

  fs::path path_of(const entry& each) const {
    if (new_shards_) return folder_ / new_shards_->sibling(shard_name::parse(each.name)->number);
    return folder_ / (new_name_.empty() ? each.name : new_name_);
  }

  static std::optional<file_status> status_of(const fs::path& path, bool follow) {
    file_status status{};
    if ((follow ? ::stat : ::lstat)(path.c_str(), &status) == 0) return status;
    if (errno == ENOENT) return std::nullopt;
    throw path_failure("write", path);
  }

  /// Checks what is in the way of each entry, and returns the room needed on each file system.
  std::map<dev_t, room> inspect() {
    const boundary limit(folder_);
    folders_.emplace(folder_, nullptr);
    for (const entry& each : list_->entries) {
      if (each.is_folder()) folders_.emplace(resolve(path_of(each)), &each);
    }
    std::map<dev_t, room> needs;
    for (const entry& each : list_->entries) {
      const fs::path path = path_of(each);
      const std::optional<file_status> here = status_of(path, false);
      const bool is_link = here && S_ISLNK(here->st_mode);
      const bool unsafe = is_link && list_->is_folder() && !may_stay(limit, path, each);
      if (unsafe) unsafe_links_.insert(&each);
      const std::optional<file_status> old = is_link ? status_of(path, true) : here;
      const mode_t type = each.is_folder() ? S_IFDIR : S_IFREG;
      if ((old && (old->st_mode & S_IFMT) != type) ||
          (each.is_folder() && (unsafe || merges_folders(each)))) {
        throw error(std::make_error_code(std::errc::file_exists),
                    concat(quote_path(path), " is in the way: the source has a ",
                           each.is_folder() ? "folder" : "file", " of that name"));
      }
      one_at_a_time_ |= is_link && each.is_folder();
      if (each.is_folder()) continue;
      const std::optional<file_status> partial = status_of(partial_path(path), false);
      if (partial) wait_for_writer(partial_path(path));
      const bool same_size = old && static_cast<std::uint64_t>(old->st_size) == each.size;
      if (same_size && !partial && !unsafe) continue;
      const auto [folder, device] = nearest_existing(path.parent_path());
      if (::access(folder.c_str(), W_OK) != 0) throw path_failure("write to", folder);
      if (each.alias) continue;
      missing_ += each.size;
      room& need = needs.try_emplace(device, room{folder}).first->second;
      need.growth += static_cast<std::int64_t>(round_up(each.size, disk_block));
      if (partial) need.growth -= partial->st_blocks * 512;
      need.peak = std::max(need.peak, need.growth);
      if (old && !is_link && old->st_nlink == 1) need.growth -= old->st_blocks * 512;
    }
    return needs;
  }

  static fs::path resolve(const fs::path& path) {
    std::error_code failure;
    fs::path end = fs::weakly_canonical(path, failure);
    if (failure) throw path_failure("follow", path, failure.value());
    return end;
  }

  /// Whether links here make one folder of this one and another of the source.
  bool merges_folders(const entry& folder) const {
    const entry* first = folders_.at(resolve(path_of(folder)));
    return first == nullptr || first->stamp != folder.stamp;
  }

  /// The entry that goes to `path`, whose folder is canonical and may lie outside the target.
  const entry* entry_at(const fs::path& path) const {
    const auto found = folders_.find(path.parent_path());
    if (found == folders_.end()) return nullptr;
    const fs::path folder = found->second == nullptr ? "" : found->second->name;
    return list_->find((folder / path.filename()).native());
  }

  /// Whether an existing symbolic link may stay. Nothing is written through a link to a file: the
  /// link is replaced if the file differs. But any name on its way may itself be replaced later, so
  /// each one in the target must be the same file at the source. Then the links among them stay
  /// too.
  bool may_stay(const boundary& limit, const fs::path& link, const entry& wanted) const {
    fs::path next = first_hop(link);
    const fs::path end = resolve(next);
    if (!follow_links_ && !(wanted.is_folder() ? limit.encloses(end) : limit.admits(end))) {
      throw limit.refusal(link);
    }
    for (int hops = 0; hops < max_hops; ++hops, next = first_hop(next)) {
      const entry* twin = entry_at(next);
      if (twin != nullptr && twin->stamp != wanted.stamp) return false;
      if (twin == nullptr && (limit.encloses(next) || limit.encloses(end))) return false;
      if (std::error_code absent; !fs::is_symlink(next, absent)) return true;
    }
    return false;
  }

  /// A process that was killed keeps its lock until the kernel has ended its last writes.
  static void wait_for_writer(const fs::path& partial) {
    const descriptor opened = open_path(partial, O_RDWR | O_NOFOLLOW);
    for (int tries = 0; opened && tries < 300; ++tries) {
      if (::flock(opened.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }

  static std::pair<fs::path, dev_t> nearest_existing(fs::path folder) {
    for (;; folder = folder.parent_path()) {
      if (const auto status = status_of(folder, true)) return {folder, status->st_dev};
    }
  }

  void check_room(const room& need) const {
    const auto needed = static_cast<std::uint64_t>(need.peak);
    const std::uint64_t available = free_space(need.folder);
    if (needed <= available) return;
    throw error(
        std::make_error_code(std::errc::no_space_on_device),
        concat("not enough space for ", quote_path(path()), ": it needs ", mebibytes(needed),
               ", and ", available >> 20, " MiB are free in ", quote_path(need.folder)));
  }

  context* ctx_;
  const manifest* list_;
  bool follow_links_;
  fs::path folder_;
  bool one_at_a_time_ = false;
  std::uint64_t missing_ = 0;
  std::set<const entry*> unsafe_links_;
  // The first entry that goes to each canonical folder, or null for the top.
  std::map<fs::path, const entry*> folders_;
  std::vector<std::shared_ptr<incoming_file>> refs_;
  // Each comes after the one that it leads to.
  std::vector<std::pair<const entry*, alias_of>> aliases_;
  std::size_t aliases_made_ = 0;
  // Set where a file is to have another name than at the source.
  std::string new_name_;
  std::optional<shard_name> new_shards_;
  std::shared_ptr<incoming_file> latest_;
  std::uint32_t latest_index_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
