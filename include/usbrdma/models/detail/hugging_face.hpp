#pragma once

// The layout of a Hugging Face cache.
//
//     HUB/models--ORG--NAME/refs/main             holds a revision, REV
//     HUB/models--ORG--NAME/snapshots/REV/FILE    a link to ../../blobs/HASH
//     HUB/models--ORG--NAME/blobs/HASH            a file, or a link to HUB/blobs/XX/HASH

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include <usbrdma/core/error.hpp>
#include <usbrdma/core/log.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

namespace fs = std::filesystem;

inline fs::path home_folder() {
  if (const std::optional<std::string_view> home = variable("HOME")) return *home;
  throw error(errc::invalid_argument, "HOME is not set, so a cache has no default place");
}

inline fs::path user_cache_folder() {
  const std::optional<std::string_view> given = variable("XDG_CACHE_HOME");
  return given ? fs::path(*given) : home_folder() / ".cache";
}

namespace hugging_face {

inline constexpr std::string_view model_prefix = "models--";
inline constexpr std::size_t longest_id = 200;

/// Where huggingface_hub would look.
inline fs::path cache_folder() {
  const auto expanded = [](std::string_view path) {
    return path.starts_with("~/") ? home_folder() / path.substr(2) : fs::path(path);
  };
  for (const char* name : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}) {
    if (const std::optional<std::string_view> given = variable(name)) return expanded(*given);
  }
  const std::optional<std::string_view> home = variable("HF_HOME");
  return (home ? expanded(*home) : user_cache_folder() / "huggingface") / "hub";
}

/// Whether `text` has the form `ORG/NAME`, or `NAME` as the oldest models have.
inline bool is_id(std::string_view text) {
  const auto is_word = [](std::string_view word) {
    constexpr std::string_view letters =
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-.";
    return !word.empty() && !word.starts_with('.') && word.find("--") == std::string_view::npos &&
           word.find_first_not_of(letters) == std::string_view::npos;
  };
  const std::size_t slash = text.find('/');
  return text.size() <= longest_id && is_word(text.substr(0, slash)) &&
         (slash == std::string_view::npos || is_word(text.substr(slash + 1)));
}

inline std::string folder_of(std::string id) {
  if (const std::size_t slash = id.find('/'); slash != std::string::npos) {
    id.replace(slash, 1, "--");
  }
  return concat(model_prefix, id);
}

/// The reverse of `folder_of`.
inline std::optional<std::string> id_of(std::string_view folder) {
  if (!folder.starts_with(model_prefix)) return std::nullopt;
  std::string id(folder.substr(model_prefix.size()));
  if (const std::size_t dashes = id.find("--"); dashes != std::string::npos) {
    id.replace(dashes, 2, "/");
  }
  if (!is_id(id)) return std::nullopt;
  return id;
}

inline bool is_repository(const fs::path& folder) {
  const std::string name = folder.filename();
  return name.starts_with(model_prefix) || name.starts_with("datasets--") ||
         name.starts_with("spaces--");
}

/// The repository that the canonical `folder` is, or is a part of.
inline std::optional<fs::path> repository_around(fs::path folder) {
  for (; folder.has_relative_path(); folder = folder.parent_path()) {
    if (folder.filename() == "snapshots") return folder.parent_path();
    if (is_repository(folder)) return folder;
  }
  return std::nullopt;
}

/// The folder of blobs that the repositories of `hub` share, if it has one.
inline std::optional<fs::path> shared_blobs(const fs::path& hub) {
  std::error_code absent;
  if (!fs::exists(hub / "blobs/.huggingface-shared-blobs", absent)) return std::nullopt;
  return hub / "blobs";
}

}  // namespace hugging_face
}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
