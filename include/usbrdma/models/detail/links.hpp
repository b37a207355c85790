#pragma once

// Gives a file at the target a further name.

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>

#include <usbrdma/models/detail/manifest.hpp>
#include <usbrdma/models/detail/uncached_file.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

inline bool is_same_file(const fs::path& one, const fs::path& other) {
  std::error_code absent;
  return fs::equivalent(one, other, absent);
}

/// Whether two paths are one name in one folder, as a link to the folder makes them.
inline bool is_same_name(const fs::path& one, const fs::path& other) {
  return one.filename() == other.filename() && is_same_file(one.parent_path(), other.parent_path());
}

/// False, with errno set, if it cannot be made.
inline bool try_link(link_kind kind, const fs::path& file, const fs::path& name) {
  if (kind == link_kind::hard) {
    return ::linkat(AT_FDCWD, file.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) == 0;
  }
  std::error_code failure;
  const fs::path way = fs::relative(file.parent_path(), name.parent_path(), failure);
  if (failure) throw path_failure("examine", file, failure.value());
  return ::symlink((way / file.filename()).lexically_normal().c_str(), name.c_str()) == 0;
}

/// Makes `name` a link to `file` in one step, of the other kind if the file system refuses this
/// one. False if it has no links at all. It blocks.
inline bool replace_with_link(link_kind kind, const fs::path& file, const fs::path& name) {
  const fs::path next = partial_path(name);
  if (::unlink(next.c_str()) != 0 && errno != ENOENT) throw path_failure("write", name);
  const link_kind other = kind == link_kind::hard ? link_kind::symbolic : link_kind::hard;
  if (!try_link(kind, file, next) && !try_link(other, file, next)) {
    if (errno == EPERM || errno == EOPNOTSUPP || errno == ENOSYS || errno == EXDEV) return false;
    throw path_failure("make the link", name);
  }
  if (::rename(next.c_str(), name.c_str()) != 0) throw path_failure("replace", name);
  // Where `name` was a hard link to the file already, the rename has done nothing.
  if (::unlink(next.c_str()) != 0 && errno != ENOENT) throw path_failure("remove", next);
  return true;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
