#pragma once

// Where a user's default key is kept, and whether there is one.

#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <string>
#include <vector>

#include <usbrdma/core/error.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Empty if the user has no home.
inline std::string config_folder() {
  // The XDG specification says to ignore a relative path.
  const char* chosen = std::getenv("XDG_CONFIG_HOME");
  if (chosen != nullptr && *chosen == '/') return chosen;
  const char* home = std::getenv("HOME");
  if (home != nullptr && *home == '/') return concat(home, "/.config");

  // A service may be started without HOME.
  passwd entry{};
  passwd* found = nullptr;
  std::vector<char> strings(16384);
  const int status = ::getpwuid_r(::geteuid(), &entry, strings.data(), strings.size(), &found);
  if (status != 0 || found == nullptr || *entry.pw_dir != '/') return {};
  return concat(entry.pw_dir, "/.config");
}

/// Whether the user has put anything at `path`. A broken link or a locked folder counts, so that it
/// gives an error and does not turn the check off. A home that this user may not enter is someone
/// else's, as after `su` or in a container.
inline bool default_key_exists(const std::string& path) {
  struct stat status{};
  if (::lstat(path.c_str(), &status) == 0) return true;
  const bool is_absent = errno == ENOENT || errno == ENOTDIR;
  const std::string folder = path.substr(0, path.rfind('/'));
  if (::lstat(folder.c_str(), &status) != 0) return false;
  return !is_absent || ::stat(folder.c_str(), &status) != 0;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
