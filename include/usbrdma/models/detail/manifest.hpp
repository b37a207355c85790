#pragma once

// The list of a model's files, its encoding, and its division into chunks.

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/core/detail/record.hpp>
#include <usbrdma/memory/remote.hpp>
#include <usbrdma/models/detail/names.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

/// Files are hashed, compared and sent in chunks that start at multiples of this.
inline constexpr std::uint32_t chunk_size = 1 << 20;

enum class entry_kind : std::uint8_t { file, program, folder };

enum class link_kind : std::uint8_t { hard, symbolic };

/// Says that an entry is a further name for the contents of another, which may be an alias too.
struct alias_of {
  /// An index into `manifest::entries`.
  std::uint32_t file = 0;
  link_kind kind = link_kind::hard;
};

struct entry {
  std::string name;
  entry_kind kind = entry_kind::file;
  std::uint64_t size = 0;
  /// Changes whenever the source's file does. Two names of one file or folder have the same.
  std::uint64_t stamp = 0;
  /// An alias has no chunks of its own to move. It is also a whole file, to a peer that knows of
  /// no aliases, and so it equals the entry that such a peer has.
  std::optional<alias_of> alias = std::nullopt;

  bool operator==(const entry& other) const {
    return name == other.name && kind == other.kind && size == other.size && stamp == other.stamp;
  }

  bool is_folder() const noexcept { return kind == entry_kind::folder; }

  /// An empty file has one empty chunk, so that it takes the same path as any other.
  std::uint64_t chunks() const noexcept {
    return is_folder() ? 0 : std::max<std::uint64_t>(1, (size + chunk_size - 1) / chunk_size);
  }
};

/// The files of a model.
struct manifest {
  static constexpr std::size_t max_entries = 1'000'000;
  static constexpr std::size_t max_encoded_size = 128 << 20;
  static constexpr std::uint64_t max_bytes = std::uint64_t{1} << 60;

  /// The file that was named, which may have brought its sibling shards. Empty for a folder.
  std::string named_file;
  /// Sorted by name, so a folder comes before what is in it.
  std::vector<entry> entries;
  /// `ORG/NAME`, if the folder is a repository that was found by that id in a Hugging Face cache.
  std::string hub_id{};

  bool is_folder() const noexcept { return named_file.empty(); }

  const entry* find(std::string_view name) const {
    const auto found = std::ranges::lower_bound(entries, name, std::less<>(), &entry::name);
    return found != entries.end() && found->name == name ? &*found : nullptr;
  }

  std::uint32_t index_of(const entry& each) const noexcept {
    return static_cast<std::uint32_t>(&each - entries.data());
  }

  /// How many aliases lie between `each` and its contents, itself included.
  unsigned depth_of(const entry& each) const {
    unsigned depth = 0;
    for (const entry* at = &each; at->alias; at = &entries[at->alias->file]) {
      if (++depth > max_alias_depth) throw refusal(each.name, "is in a loop of links");
    }
    return depth;
  }

  std::uint64_t files() const {
    return entries.size() - std::ranges::count_if(entries, &entry::is_folder);
  }

  std::uint64_t bytes() const {
    std::uint64_t sum = 0;
    for (const entry& each : entries) sum += each.alias ? 0 : each.size;
    return sum;
  }

  void write(record_writer& out) const {
    out.put(named_file).put(static_cast<std::uint32_t>(entries.size()));
    for (const entry& each : entries) {
      out.put(each.name).put(each.kind).put(each.size).put(each.stamp);
    }
  }

  /// Accepts only a tree of plain names, so that whoever stores it stays inside one folder.
  static manifest read(record_reader& in) {
    manifest list;
    list.named_file = in.get_text("named file", NAME_MAX);
    const auto count = in.get<std::uint32_t>("number of files", max_entries);
    for (std::uint64_t room = max_bytes; list.entries.size() < count;) {
      entry next;
      next.name = in.get_text("file name", PATH_MAX);
      next.kind = in.get("file kind", entry_kind::folder);
      next.size = in.get<std::uint64_t>("file size", next.is_folder() ? 0 : room);
      next.stamp = in.get<std::uint64_t>("file stamp");
      room -= next.size;
      list.check_next(next);
      list.entries.push_back(std::move(next));
    }
    if (!list.is_folder()) list.check_shards();
    return list;
  }

  /// What the first release does not know. It goes last in a message or record, where that release
  /// does not look.
  void write_extension(record_writer& out) const {
    const auto is_alias = [](const entry& each) { return each.alias.has_value(); };
    out.put(hub_id).put(static_cast<std::uint32_t>(std::ranges::count_if(entries, is_alias)));
    for (const entry& each : entries) {
      if (each.alias) out.put(index_of(each)).put(each.alias->file).put(each.alias->kind);
    }
  }

  void read_extension(record_reader& in) {
    hub_id = in.get_text("model id", hugging_face::longest_id);
    if (!hub_id.empty() && !hugging_face::is_id(hub_id)) throw refusal(hub_id, "is no model's id");
    const auto size = static_cast<std::uint32_t>(entries.size());
    for (auto count = in.get("number of aliases", size); count > 0; --count) {
      entry& name = entries[in.get("alias", size - 1)];
      const alias_of alias{in.get("aliased file", size - 1), in.get("link", link_kind::symbolic)};
      const entry& file = entries[alias.file];
      if (name.is_folder() || name.kind != file.kind || name.size != file.size) {
        throw refusal(name.name, "is a link to something unlike it");
      }
      name.alias = alias;
    }
    for (const entry& each : entries) depth_of(each);
  }

 private:
  /// More than the kernel follows.
  static constexpr unsigned max_alias_depth = 64;

  static error refusal(std::string_view name, const char* fault) {
    return {errc::protocol_error, concat("the name ", quote(name), " ", fault)};
  }

  void check_next(const entry& next) const {
    if (!is_plain_name(next.name)) throw refusal(next.name, "could lead outside the target folder");
    if (!entries.empty() && next.name <= entries.back().name) {
      throw refusal(next.name, "is repeated or out of order");
    }
    const std::size_t slash = next.name.rfind('/');
    if (slash == std::string::npos) return;
    const entry* parent = find(std::string_view(next.name).substr(0, slash));
    if (parent == nullptr || !parent->is_folder()) throw refusal(next.name, "is in no folder");
  }

  void check_shards() const {
    const std::optional<shard_name> shard = shard_name::parse(named_file);
    if (entries.size() != (shard ? shard->count : 1)) {
      throw refusal(named_file, "comes with the wrong number of files");
    }
    for (unsigned i = 0; i < entries.size(); ++i) {
      if (entries[i].is_folder() ||
          entries[i].name != (shard ? shard->sibling(i + 1) : named_file)) {
        throw refusal(entries[i].name, "is no part of the file that was named");
      }
    }
  }
};

/// A part of a file that does not cross a multiple of `chunk_size`.
struct chunk {
  /// Distinguishes this chunk from the others that are in flight.
  std::uint64_t id = 0;
  std::uint64_t offset = 0;
  /// An index into `manifest::entries`.
  std::uint32_t file = 0;
  std::uint32_t size = 0;

  bool operator==(const chunk&) const = default;
};

/// Chunk `number` of `file`, which is the entry `index`.
inline chunk chunk_of(const entry& file, std::uint32_t index, std::uint64_t number) {
  const std::uint64_t offset = number * chunk_size;
  const std::uint64_t size = std::min<std::uint64_t>(chunk_size, file.size - offset);
  return {0, offset, index, static_cast<std::uint32_t>(size)};
}

/// Throws unless `extent`, which a client asks for, lies within one chunk of a file in `list`.
inline void check_range(chunk extent, const manifest& list) {
  if (extent.file >= list.entries.size() || list.entries[extent.file].is_folder()) {
    throw error(errc::out_of_range, concat("the model has no file number ", extent.file));
  }
  const entry& file = list.entries[extent.file];
  if (fits(extent.offset, extent.size, file.size) &&
      fits(extent.offset % chunk_size, extent.size, chunk_size)) {
    return;
  }
  throw error(errc::out_of_range, concat(extent.size, " bytes at offset ", extent.offset,
                                         " are not within one chunk of ", quote(file.name)));
}

/// Yields every chunk of a manifest that has to move, in the same order on every rank.
class chunk_cursor {
 public:
  explicit chunk_cursor(const manifest& list) : list_(&list) {}

  std::optional<chunk> next() {
    for (; file_ < list_->entries.size(); ++file_, index_ = 0) {
      const entry& current = list_->entries[file_];
      if (current.alias || index_ == current.chunks()) continue;
      chunk extent = chunk_of(current, file_, index_++);
      extent.id = id_++;
      return extent;
    }
    return std::nullopt;
  }

 private:
  const manifest* list_;
  std::uint32_t file_ = 0;
  std::uint64_t index_ = 0;
  std::uint64_t id_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
