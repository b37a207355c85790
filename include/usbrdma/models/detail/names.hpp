#pragma once

// What the names of model files mean, and which of them are safe.

#include <algorithm>
#include <climits>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <usbrdma/core/error.hpp>
#include <usbrdma/models/detail/digest.hpp>
#include <usbrdma/models/detail/hugging_face.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

inline std::string quote_path(const fs::path& path) { return quote(path.native()); }

/// The error for a call on `path` that has just set errno.
inline error path_failure(std::string_view verb, const fs::path& path, int number = errno) {
  return system_failure(number, concat("cannot ", verb, " ", quote_path(path)));
}

/// Where a file is kept until it is whole: hidden, and short however long the real name is.
inline fs::path partial_path(const fs::path& file) {
  return file.parent_path() /
         concat(".usbrdma-", hex(digest_of(file.filename().native()).low), ".part");
}

inline bool is_partial_name(std::string_view name) {
  return name.starts_with(".usbrdma-") && name.ends_with(".part");
}

/// Whether `name` is a relative path that only descends, and has no other spelling.
inline bool is_plain_name(std::string_view name) {
  if (name.size() >= PATH_MAX || name.find('\0') != std::string_view::npos) return false;
  for (;;) {
    const std::size_t slash = name.find('/');
    const std::string_view part = name.substr(0, slash);
    if (part.empty() || part == "." || part == ".." || is_partial_name(part)) return false;
    if (slash == std::string_view::npos) return true;
    name.remove_prefix(slash + 1);
  }
}

/// The one spelling of a model's name at a store: a plain name, or "." for all that it serves.
inline std::string model_name(const std::string& typed) {
  fs::path name;
  for (const fs::path& part : fs::path(typed)) {
    if (part == ".." || part.is_absolute()) {
      throw error(errc::access_denied,
                  concat("the name ", quote(typed), " could lead outside the served folder"));
    }
    if (!part.empty() && part != ".") name /= part;
  }
  if (name.empty() && !typed.empty()) return ".";
  if (is_plain_name(name.native())) return name;
  throw error(errc::invalid_argument, concat(quote(typed), " is not the name of a model"));
}

/// The name of one part of a split GGUF: `STEM-00002-of-00009.gguf`.
struct shard_name {
  std::string stem;
  unsigned number = 0;
  unsigned count = 0;

  static std::optional<shard_name> parse(std::string_view name) {
    constexpr std::size_t length = std::string_view("-00002-of-00009.gguf").size();
    if (name.size() < length) return std::nullopt;
    const std::string_view tail = name.substr(name.size() - length);
    shard_name shard{std::string(name.substr(0, name.size() - length)),
                     parse_number<unsigned>(tail.substr(1, 5)).value_or(0),
                     parse_number<unsigned>(tail.substr(10, 5)).value_or(0)};
    const bool numbered = shard.number >= 1 && shard.number <= shard.count;
    if (!numbered || shard.sibling(shard.number) != name) return std::nullopt;
    return shard;
  }

  std::string sibling(unsigned other) const {
    const auto padded = [](unsigned value) { return std::to_string(100'000 + value).substr(1); };
    return concat(stem, "-", padded(other), "-of-", padded(count), ".gguf");
  }
};

/// What the symbolic link `link` names, in a canonical folder. That may be another link.
inline fs::path first_hop(const fs::path& link) {
  std::error_code failure;
  fs::path next = link.parent_path() / fs::read_symlink(link, failure);
  if (!next.has_filename()) next = next.parent_path();
  if (!failure) next = fs::weakly_canonical(next.parent_path(), failure) / next.filename();
  if (failure) throw path_failure("follow", link, failure.value());
  return next;
}

/// Where the links in a folder may lead: inside it, and, for a Hugging Face repository or a part of
/// one, to its blobs.
class boundary {
 public:
  /// `folder` is canonical, as are the paths asked about.
  explicit boundary(fs::path folder) : folder_(std::move(folder)) {
    const std::optional<fs::path> repository = hugging_face::repository_around(folder_);
    if (!repository) return;
    blobs_.push_back(*repository / "blobs");
    if (const auto shared = hugging_face::shared_blobs(repository->parent_path())) {
      blobs_.push_back(*shared);
    }
  }

  bool encloses(const fs::path& path) const { return is_within(path, folder_); }

  bool admits(const fs::path& path) const {
    const auto holds = [&path](const fs::path& blobs) { return is_within(path, blobs); };
    return encloses(path) || std::ranges::any_of(blobs_, holds);
  }

  error refusal(const fs::path& link) const {
    return {errc::access_denied,
            concat("the link ", quote_path(link), " leads outside ", quote_path(folder_),
                   ". To allow that, give --follow-links to `sync` or `serve`.")};
  }

 private:
  static bool is_within(const fs::path& path, const fs::path& top) {
    return std::mismatch(top.begin(), top.end(), path.begin(), path.end()).first == top.end();
  }

  fs::path folder_;
  std::vector<fs::path> blobs_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
