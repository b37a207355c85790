#pragma once

// One model's folder in a cache, and the record that describes it.

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdio>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <usbrdma/models/detail/exclusions.hpp>
#include <usbrdma/models/detail/target.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

/// Gives `path` new contents in one step. It blocks, and the caller keeps other writers away.
inline void replace_file(const fs::path& path, std::string_view text) {
  const fs::path next = concat(path.native(), ".new");
  const descriptor out = open_path(next, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW, 0666);
  if (!out) throw path_failure("write", next);
  while (!text.empty()) {
    const ssize_t count = ::write(out.get(), text.data(), text.size());
    if (count < 0) throw path_failure("write", next);
    text.remove_prefix(static_cast<std::size_t>(count));
  }
  if (::fsync(out.get()) != 0) throw path_failure("sync", next);
  if (::rename(next.c_str(), path.c_str()) != 0) throw path_failure("rename", next);
  sync_folder(path.parent_path());
}

/// What a cache knows about one model.
struct cache_record {
  static constexpr std::string_view magic = "usbrdma cache\n";
  static constexpr std::uint32_t version = 1;

  /// Nothing if `text`, the contents of the file `path`, is damaged.
  static std::optional<cache_record> decode(const std::string& text, const fs::path& path) {
    if (text.size() < magic.size() + sizeof version + sizeof(digest) || !text.starts_with(magic)) {
      return std::nullopt;
    }
    record_reader in(text.substr(magic.size()));
    const auto found = in.get<std::uint32_t>("version");
    if (found != version) {
      throw error(errc::version_mismatch,
                  concat(quote_path(path), " has version ", found, ", and this program reads ",
                         version, ". Upgrade it, or use another cache folder."));
    }
    const auto checksum = in.get<digest>("checksum");
    const std::size_t header = magic.size() + sizeof version + sizeof checksum;
    if (checksum != digest_of(std::string_view(text).substr(header))) return std::nullopt;
    cache_record record;
    record.store = in.get_text("store", text.size());
    record.list = manifest::read(in);
    record.fingerprint = in.get<digest>("fingerprint");
    if (in.at_end()) return record;
    record.list.read_extension(in);
    record.name = in.get_text("model name", PATH_MAX);
    record.excluded = exclusions::read(in);
    return record;
  }

  std::string encode() const {
    record_writer body;
    body.put(store);
    list.write(body);
    body.put(fingerprint);
    list.write_extension(body);
    body.put(name);
    excluded.write(body);
    record_writer header;
    header.put(version).put(digest_of(body.data()));
    return concat(magic, header.data(), body.data());
  }

  /// The address that it was last pulled from.
  std::string store;
  /// As the store listed it.
  manifest list;
  /// The state of the local files when they were last verified. Zero until the model is whole.
  digest fingerprint;
  /// What the pull asked for. The first release records neither.
  std::string name;
  exclusions excluded;
};

/// One model's folder in a cache. Every call blocks.
///
///     NAME-KEY/record   replaced in one step; its modification time is the model's last use
///     NAME-KEY/pinned   exists while the model is pinned
///     NAME-KEY/files/   the model
///
/// The record is written before the first file and removed after the last, so that a crash leaves
/// no bytes that are not accounted for.
class cache_entry {
 public:
  /// All the shards of a split GGUF name one entry. Each set of patterns has its own.
  static cache_entry named(const fs::path& cache, std::string name, const exclusions& excluded) {
    if (const std::optional<shard_name> shard = shard_name::parse(name)) name = shard->sibling(1);
    record_writer patterns;
    if (!excluded.empty()) excluded.write(patterns);
    const std::uint64_t key = digest_of(concat(name, patterns.data())).low;
    const auto odd = [](char letter) { return !is_label_letter(letter); };
    std::ranges::replace_if(name, odd, '_');
    return {cache / concat(name.substr(0, 100), "-", hex(key)), key};
  }

  /// The entry at `folder`, unless that is something that the cache did not make.
  static std::optional<cache_entry> at(const fs::path& folder) {
    const std::string name = folder.filename();
    const std::string digits = name.substr(name.rfind('-') + 1);
    std::uint64_t key = 0;
    std::from_chars(digits.data(), digits.data() + digits.size(), key, 16);
    cache_entry entry(folder, key);
    if (hex(key) != digits || !exists(entry.record_path())) return std::nullopt;
    return entry;
  }

  static std::vector<cache_entry> all_in(const fs::path& cache) {
    std::vector<cache_entry> entries;
    std::error_code failure;
    fs::directory_iterator item(cache, failure);
    for (; !failure && item != fs::directory_iterator(); item.increment(failure)) {
      if (std::optional<cache_entry> entry = at(*item)) entries.push_back(std::move(*entry));
    }
    if (failure) throw path_failure("list", cache, failure.value());
    return entries;
  }

  /// The start of the model's name, with `_` for all but letters and digits.
  std::string label() const {
    const std::string name = folder_.filename();
    return name.substr(0, name.rfind('-'));
  }

  std::uint64_t key() const noexcept { return key_; }
  fs::path files() const { return folder_ / "files"; }
  bool is_recorded() const { return exists(record_path()); }
  bool is_pinned() const { return exists(folder_ / "pinned"); }

  void set_pinned(bool pinned) const {
    const fs::path mark = folder_ / "pinned";
    if (pinned == is_pinned()) return;
    if (pinned && !open_path(mark, O_WRONLY | O_CREAT, 0666)) throw path_failure("write", mark);
    if (!pinned) erase(mark);
    sync_folder(folder_);
  }

  fs::file_time_type last_use() const {
    std::error_code ignored;
    return fs::last_write_time(record_path(), ignored);
  }

  void mark_used() const {
    std::error_code failure;
    fs::last_write_time(record_path(), fs::file_time_type::clock::now(), failure);
    // Only its owner may choose a file's time. Others who share the cache get the kernel's tick.
    if (failure) static_cast<void>(::utimensat(AT_FDCWD, record_path().c_str(), nullptr, 0));
  }

  /// Nothing if there is no record, or a damaged one.
  std::optional<cache_record> read() const {
    const fs::path path = record_path();
    const descriptor in = open_path(path, O_RDONLY);
    if (!in && errno == ENOENT) return std::nullopt;
    if (!in) throw path_failure("read", path);
    const std::string step = concat("cannot read ", quote_path(path));
    return cache_record::decode(read_to_end(in, 2 * manifest::max_encoded_size, step), path);
  }

  void write(const cache_record& record) const {
    make_folders(folder_);
    replace_file(record_path(), record.encode());
  }

  /// Changes when any of the model's files is written to, replaced or removed. Unlike a source's
  /// stamp it outlasts chmod, new hard links and a move of the cache that keeps the times.
  digest fingerprint_of(const manifest& list) const {
    record_writer facts;
    for (const entry& each : list.entries) {
      file_status status{};
      facts.put(::lstat((files() / each.name).c_str(), &status));
      if (!each.is_folder()) facts.put(status.st_size).put(status.st_mtim);
    }
    return digest_of(facts.data());
  }

  std::uint64_t bytes_on_disk() const {
    std::uint64_t sum = 0;
    std::set<ino_t> linked;
    for (const fs::path& path : contents()) {
      file_status status{};
      if (::lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
      if (status.st_nlink > 1 && !linked.insert(status.st_ino).second) continue;
      // Without fallocate, a partial file has its whole size before it has the space.
      sum += std::min<std::int64_t>(status.st_size, status.st_blocks * 512);
    }
    return sum;
  }

  /// Removes whatever is not part of `list`, whole or partial.
  void prune(const manifest& list) const {
    std::set<fs::path> partials;
    for (const entry& each : list.entries) partials.insert(partial_path(files() / each.name));
    for (const fs::path& path : contents()) {
      std::error_code ignored;
      const entry* wanted = list.find(path.lexically_relative(files()).native());
      const bool is_folder = wanted != nullptr && wanted->is_folder();
      const fs::file_type type = is_folder ? fs::file_type::directory : fs::file_type::regular;
      const bool belongs = wanted != nullptr || partials.contains(path);
      const fs::file_type found = fs::symlink_status(path, ignored).type();
      if (found == fs::file_type::symlink && wanted != nullptr && wanted->alias) continue;
      if (!belongs || found != type) erase(path);
    }
  }

  /// A crash part way leaves files that no longer match the fingerprint.
  void remove() const {
    erase(files());
    erase(folder_);
  }

 private:
  cache_entry(fs::path folder, std::uint64_t key) : folder_(std::move(folder)), key_(key) {}

  static bool is_label_letter(char letter) {
    return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') ||
           (letter >= '0' && letter <= '9');
  }

  static bool exists(const fs::path& path) { return ::access(path.c_str(), F_OK) == 0; }

  static void erase(const fs::path& path) {
    std::error_code failure;
    fs::remove_all(path, failure);
    if (failure) throw path_failure("remove", path, failure.value());
  }

  fs::path record_path() const { return folder_ / "record"; }

  std::vector<fs::path> contents() const {
    std::vector<fs::path> paths;
    std::error_code failure;
    fs::recursive_directory_iterator item(files(), failure);
    for (; !failure && item != fs::end(item); item.increment(failure)) paths.push_back(*item);
    if (!failure || failure == std::errc::no_such_file_or_directory) return paths;
    throw path_failure("list", files(), failure.value());
  }

  fs::path folder_;
  std::uint64_t key_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
