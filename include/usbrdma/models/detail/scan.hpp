#pragma once

// Lists a model's files on disk into a manifest.

#include <sys/stat.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include <usbrdma/models/detail/exclusions.hpp>
#include <usbrdma/models/detail/manifest.hpp>
#include <usbrdma/models/detail/uncached_file.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

/// A model as it was found on disk.
struct listing {
  /// What the manifest's names are relative to.
  fs::path folder;
  manifest list;
};

struct scan_rules {
  /// For names within the model.
  exclusions excluded;
  /// A store's own, for names within the served folder.
  exclusions unserved;
  bool follow_links = false;
  /// Leaves out what cannot be copied, instead of failing.
  bool skip_faults = false;
};

/// Lists a file, the shards of a split GGUF, or a folder. Links become what they lead to, and the
/// further names of a file become its aliases. It blocks.
class scanner {
 public:
  /// What the user named may be a link to anywhere, or the id of a model in the Hugging Face cache.
  static listing of_path(const fs::path& path, const scan_rules& rules) {
    if (is_present(path) || !hugging_face::is_id(path.native())) return scanner(rules).scan(path);
    const fs::path hub = hugging_face::cache_folder();
    const fs::path repository = hub / hugging_face::folder_of(path);
    if (!is_present(repository)) {
      throw error(std::make_error_code(std::errc::no_such_file_or_directory),
                  concat("cannot read ", quote_path(path), ": it is no file or folder, and no ",
                         "model in the Hugging Face cache ", quote_path(hub)));
    }
    scanner whole(rules);
    whole.result_.list.hub_id = path;
    return whole.scan(repository / "");
  }

  /// No link may leave `served`, which is canonical, unless the rules allow it.
  static listing of_name(const fs::path& served, const std::string& typed,
                         const scan_rules& rules) {
    scanner confined(rules);
    confined.limit_.emplace(served);
    std::string name = model_name(typed);
    if (!is_present(served / name) && hugging_face::is_id(name) &&
        is_present(served / hugging_face::folder_of(name))) {
      name = confined.main_snapshot(served, hugging_face::folder_of(name));
    }
    if (name == ".") return confined.scan(served / name);
    for (const fs::path& part : fs::path(name)) {
      confined.served_as_ /= part;
      if (confined.is_unserved(confined.served_as_, is_folder(served / confined.served_as_))) {
        throw path_failure("read", served / name, ENOENT);
      }
    }
    return confined.scan(served / name);
  }

 private:
  struct found {
    fs::path real;
    file_status status;
  };

  struct item {
    entry listed;
    dev_t device = 0;
    /// The hash of its canonical path, or zero if it has hard links. Some file systems give
    /// different files one inode number.
    std::uint64_t only_path = 0;
    /// The name within the model that a symbolic link makes this one stand for, if any.
    std::string leads_to;
    bool is_link = false;
    bool is_blob = false;
  };

  explicit scanner(const scan_rules& rules) : rules_(&rules) {}

  /// What cannot be examined counts as present, so that reading it reports why.
  static bool is_present(const fs::path& path) {
    std::error_code ignored;
    return fs::symlink_status(path, ignored).type() != fs::file_type::not_found;
  }

  static bool is_folder(const fs::path& path) {
    std::error_code ignored;
    return fs::is_directory(path, ignored);
  }

  std::string main_snapshot(const fs::path& served, const std::string& repository) const {
    const fs::path path = follow(served / repository / "refs/main").real;
    return model_name(concat(repository, "/snapshots/", trim(read_small_file(path, NAME_MAX))));
  }

  listing scan(const fs::path& path) {
    const found top = follow(path);
    if (S_ISDIR(top.status.st_mode)) {
      if (!limit_) limit_.emplace(top.real);
      result_.folder = path;
      top_ = top.real;
      add_folder({}, top.real);
    } else {
      result_.folder = path.parent_path();
      add_named_file(path.filename());
    }
    if (!rules_->excluded.empty() || !rules_->unserved.empty() || !result_.list.hub_id.empty()) {
      drop_unused_blobs();
    }
    std::ranges::sort(items_, {}, [](const item& each) -> auto& { return each.listed.name; });
    for (item& each : items_) result_.list.entries.push_back(std::move(each.listed));
    find_aliases();
    return std::move(result_);
  }

  found follow(const fs::path& path) const {
    std::error_code failure;
    found end{fs::canonical(path, failure), {}};
    if (std::error_code ignored; failure && fs::is_symlink(path, ignored)) {
      throw path_failure("follow the dangling link", path, failure.value());
    }
    if (failure) throw path_failure("read", path, failure.value());
    if (limit_ && !rules_->follow_links && !limit_->admits(end.real)) throw limit_->refusal(path);
    if (::stat(end.real.c_str(), &end.status) != 0) throw path_failure("read", path);
    return end;
  }

  void add_named_file(const std::string& name) {
    result_.list.named_file = name;
    const std::optional<shard_name> shard = shard_name::parse(name);
    for (unsigned number = 1; number <= (shard ? shard->count : 1); ++number) {
      const std::string each = shard ? shard->sibling(number) : name;
      if (rules_->unserved.match(served_as_.parent_path() / each, false)) {
        throw path_failure("read", result_.folder / each, ENOENT);
      }
      add_file(each, follow(result_.folder / each));
    }
  }

  void add_folder(const fs::path& name, const fs::path& real) {
    std::error_code failure;
    fs::directory_iterator next(real, failure);
    for (; !failure && next != fs::directory_iterator(); next.increment(failure)) {
      const fs::path inner = name / next->path().filename();
      if (is_left_out(inner, *next)) continue;
      try {
        add_any(inner, next->path());
      } catch (const error& fault) {
        if (!rules_->skip_faults || fault.code() == errc::limit_exceeded) throw;
        log(log_level::warn, "left out of a list: ", fault.what());
      }
    }
    if (failure) throw path_failure("list", result_.folder / name, failure.value());
  }

  bool is_left_out(const fs::path& name, const fs::directory_entry& place) const {
    std::error_code ignored;
    const bool folder = place.is_directory(ignored);
    return is_partial_name(name.filename().native()) ||
           (folder && name.filename() == "lost+found") || rules_->excluded.match(name, folder) ||
           is_unserved(served_as_ / name, folder);
  }

  /// A Hugging Face repository also goes by ORG/NAME.
  bool is_unserved(const fs::path& name, bool folder) const {
    if (rules_->unserved.match(name, folder)) return true;
    const std::optional<std::string> id = hugging_face::id_of(name.filename().native());
    return folder && id && rules_->unserved.match(name.parent_path() / *id, true);
  }

  /// `place` is where `name` lies, in a canonical folder.
  void add_any(const fs::path& name, const fs::path& place) {
    const found end = follow(result_.folder / name);
    if (!S_ISDIR(end.status.st_mode)) {
      item& file = add_file(name, end);
      file.is_link = end.real != place;
      if (place != top_ / name) {
        file.leads_to = place.lexically_relative(top_);
      } else if (file.is_link) {
        file.leads_to = first_hop(place).lexically_relative(top_);
      }
      file.is_blob = name.parent_path().filename() == "blobs" &&
                     hugging_face::is_repository(place.parent_path().parent_path());
      return;
    }
    // A folder's stamp hashes its path, since all subvolume roots share an inode number.
    const std::uint64_t stamp = digest_of(end.real.native()).low;
    for (fs::path above = name.parent_path();; above = above.parent_path()) {
      if (follow(result_.folder / above).real == end.real) {
        throw path_failure("follow", result_.folder / name, ELOOP);
      }
      if (above.empty()) break;
    }
    add({name, entry_kind::folder, 0, stamp});
    add_folder(name, end.real);
  }

  item& add_file(const std::string& name, const found& end) {
    const file_status& status = end.status;
    if (!S_ISREG(status.st_mode)) {
      throw error(errc::not_supported,
                  concat(quote_path(result_.folder / name), " is not an ordinary file"));
    }
    const entry_kind kind =
        (status.st_mode & S_IXUSR) != 0 ? entry_kind::program : entry_kind::file;
    item& file = add({name, kind, static_cast<std::uint64_t>(status.st_size), stamp_of(status)});
    file.device = status.st_dev;
    if (status.st_nlink <= 1) file.only_path = digest_of(end.real.native()).low;
    return file;
  }

  item& add(entry next) {
    name_bytes_ += next.name.size();
    if (items_.size() == manifest::max_entries || name_bytes_ > manifest::max_encoded_size / 2) {
      throw error(errc::limit_exceeded, concat(quote_path(result_.folder),
                                               " has over a million files, or 64 MiB of names"));
    }
    items_.emplace_back().listed = std::move(next);
    return items_.back();
  }

  /// A blob that no listed file stands for is an unfinished download, or an excluded file's.
  void drop_unused_blobs() {
    std::set<std::string> used;
    for (const item& each : items_) used.insert(each.leads_to);
    std::erase_if(
        items_, [&](const item& each) { return each.is_blob && !used.contains(each.listed.name); });
  }

  void find_aliases() {
    manifest& list = result_.list;
    std::map<std::tuple<dev_t, std::uint64_t, std::uint64_t>, std::uint32_t> first_names;
    // The contents go to a name that is no symbolic link, where they have one.
    std::vector<std::uint32_t> order(list.entries.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {},
                      [this](auto index) { return std::pair(items_[index].is_link, index); });
    for (const std::uint32_t index : order) {
      entry& file = list.entries[index];
      if (file.is_folder()) continue;
      const entry* next = list.find(items_[index].leads_to);
      if (next != nullptr && next->stamp == file.stamp) {
        file.alias = {list.index_of(*next), link_kind::symbolic};
        continue;
      }
      const auto [first, is_new] = first_names.try_emplace(
          {items_[index].device, file.stamp, items_[index].only_path}, index);
      if (!is_new) file.alias = {first->second, link_kind::hard};
    }
  }

  const scan_rules* rules_;
  std::optional<boundary> limit_;
  fs::path top_;
  fs::path served_as_;
  std::vector<item> items_;
  std::size_t name_bytes_ = 0;
  listing result_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
