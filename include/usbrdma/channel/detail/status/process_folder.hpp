#pragma once

// Reads /proc/PID, and only those of its files that never wait for the process.

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/core/detail/text.hpp>
#include <usbrdma/io/detail/descriptor.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A process that has ended, is another user's or is hidden by the kernel reads as empty. Any other
/// failure throws.
class process_folder {
 public:
  struct memfd {
    int number;  // Its descriptor in that process.
    std::string name;
  };

  struct facts {
    std::string command;
    bool is_stopped = false;
    bool has_memory = false;  // False once it has begun to exit.
    std::string own_pid;      // What `getpid` gives it, which differs inside a container.
  };

  static std::vector<int> all_pids() {
    std::vector<int> pids = numbers_in(open_at(AT_FDCWD, "/proc", O_DIRECTORY));
    if (pids.empty()) throw error(errc::invalid_argument, "/proc lists no process. Is it mounted?");
    return pids;
  }

  /// The open folder stays with its process, even if the number passes to another.
  process_folder(int pid, uid_t user)
      : folder_(open_at(AT_FDCWD, concat("/proc/", pid), O_DIRECTORY)) {
    if (folder_ && facts_of(folder_).st_uid != user) folder_ = {};
  }

  /// Those whose name starts with `prefix`.
  std::vector<memfd> memfds(std::string_view prefix) const {
    if (!folder_) return {};
    std::vector<memfd> found;
    for (const int number : numbers_in(open_at(folder_.get(), "fd", O_DIRECTORY))) {
      std::string name = memfd_name(folder_.get(), concat("fd/", number));
      if (name.starts_with(prefix)) found.push_back({number, std::move(name)});
    }
    return found;
  }

  /// Whether the process lives and is the user's, and yet the kernel hides its descriptors.
  bool is_hidden() const {
    if (!folder_) return false;
    // The kernel guards this link as it does those in "fd".
    char first = 0;
    if (::readlinkat(folder_.get(), "exe", &first, 1) >= 0 || errno != EACCES) return false;
    const std::optional<facts> found = read_facts();
    return found && found->has_memory;
  }

  /// Opens it for reading. Empty if the process has closed it meanwhile, or if it is not `owner`'s:
  /// a process may hold a file that another user wrote.
  descriptor open(const memfd& file, uid_t owner) const {
    // The number may by now be a pipe's or a device's, and opening one of those has effects.
    const descriptor pinned = open_at(folder_.get(), concat("fd/", file.number), O_PATH);
    if (!pinned) return {};
    const std::string path = concat("/proc/thread-self/fd/", pinned.get());
    if (memfd_name(AT_FDCWD, path) != file.name) return {};
    const struct stat found = facts_of(pinned);
    if (!S_ISREG(found.st_mode) || found.st_uid != owner) return {};
    return open_at(AT_FDCWD, path, O_NONBLOCK);
  }

  std::optional<facts> read_facts() const {
    const std::optional<std::string> command = read_text("comm");
    const std::optional<std::string> status = read_text("status");
    if (!command || !status) return std::nullopt;
    facts found;
    found.command = command->substr(0, command->rfind('\n'));
    for (const std::string_view line : split(*status, '\n')) {
      const std::string_view value = trim(line.substr(line.find(':') + 1));
      if (line.starts_with("VmSize:")) found.has_memory = true;
      if (line.starts_with("State:"))
        found.is_stopped = value.starts_with('T') || value.starts_with('t');
      if (line.starts_with("Pid:") || line.starts_with("NSpid:"))
        found.own_pid = split(value, '\t').back();
    }
    return found;
  }

 private:
  std::optional<std::string> read_text(const std::string& name) const {
    const descriptor file = open_at(folder_.get(), name, 0);
    if (!file) return std::nullopt;
    try {
      return read_to_end(file, std::size_t{1} << 20, concat("cannot read /proc/PID/", name));
    } catch (const error& failure) {
      if (failure.code() == std::errc::no_such_process) return std::nullopt;
      throw;
    }
  }

  static void throw_unless_out_of_sight(std::string_view path) {
    const int number = errno;
    if (number == ENOENT || number == ESRCH || number == EACCES || number == EPERM) return;
    throw system_failure(number, concat("cannot read ", quote(path), " in /proc"));
  }

  static descriptor open_at(int folder, const std::string& path, int flags) {
    descriptor file(::openat(folder, path.c_str(), O_RDONLY | O_CLOEXEC | flags));
    if (!file) throw_unless_out_of_sight(path);
    return file;
  }

  static struct stat facts_of(const descriptor& file) {
    struct stat found{};
    check(::fstat(file.get(), &found), "fstat");
    return found;
  }

  /// The entries of `folder` whose names are numbers.
  static std::vector<int> numbers_in(descriptor folder) {
    if (!folder) return {};
    const auto close = [](DIR* opened) { static_cast<void>(::closedir(opened)); };
    const std::unique_ptr<DIR, decltype(close)> listing(::fdopendir(folder.get()), close);
    if (!listing) {
      throw_unless_out_of_sight("a folder");
      return {};
    }
    folder.release();
    std::vector<int> numbers;
    for (;;) {
      errno = 0;
      // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this listing.
      const dirent* entry = ::readdir(listing.get());
      if (entry == nullptr) break;
      if (const std::optional<int> number = parse_number<int>(entry->d_name))
        numbers.push_back(*number);
    }
    if (errno != 0) throw_unless_out_of_sight("a folder");
    return numbers;
  }

  /// Empty if `link` leads to no memfd.
  static std::string memfd_name(int folder, const std::string& link) {
    constexpr std::string_view before = "/memfd:";
    constexpr std::string_view after = " (deleted)";
    std::array<char, 512> buffer{};
    const ssize_t size = ::readlinkat(folder, link.c_str(), buffer.data(), buffer.size());
    if (size < 0) {
      if (errno != ENAMETOOLONG) throw_unless_out_of_sight(link);
      return {};
    }
    const std::string_view target(buffer.data(), static_cast<std::size_t>(size));
    if (!target.starts_with(before) || !target.ends_with(after)) return {};
    return std::string(target.substr(before.size(), target.size() - before.size() - after.size()));
  }

  descriptor folder_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
