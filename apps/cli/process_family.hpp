// Child processes that cannot outlive the tool, however it ends.
#pragma once

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "units.hpp"

namespace cli {

/// Passes on the result of a system call, unless it is negative.
template <class Result>
Result checked(Result result, const char* step) {
  if (result < 0) throw std::system_error(errno, std::system_category(), step);
  return result;
}

class owned_descriptor {
 public:
  owned_descriptor() = default;
  explicit owned_descriptor(int number) : number_(number) {}
  owned_descriptor(owned_descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}

  owned_descriptor& operator=(owned_descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }

  ~owned_descriptor() {
    if (number_ >= 0) ::close(number_);
  }

  int get() const { return number_; }

 private:
  int number_ = -1;
};

struct pipe_ends {
  pipe_ends() {
    std::array<int, 2> ends{};
    checked(::pipe2(ends.data(), O_CLOEXEC), "cannot make a pipe");
    out = owned_descriptor(ends[0]);
    in = owned_descriptor(ends[1]);
  }

  owned_descriptor out;
  owned_descriptor in;
};

/// The children share one process group, led by a guard that kills it when a pipe from this process
/// closes: that covers SIGKILL. Descendants that leave the group are adopted, and found at the end.
///
/// The process must have no other thread.
class process_family {
 public:
  using variables = std::vector<std::pair<std::string, std::string>>;

  process_family() {
    sigset_t handled;
    sigemptyset(&handled);
    std::signal(SIGCHLD, SIG_DFL);
    for (const int number : {SIGCHLD, SIGINT, SIGTERM, SIGHUP}) {
      struct sigaction inherited{};
      checked(::sigaction(number, nullptr, &inherited), "sigaction");
      if (inherited.sa_handler != SIG_IGN) sigaddset(&handled, number);  // As nohup asks.
    }
    checked(::sigprocmask(SIG_BLOCK, &handled, &original_mask_), "sigprocmask");
    signals_ = owned_descriptor(checked(::signalfd(-1, &handled, SFD_CLOEXEC), "signalfd"));
    checked(::prctl(PR_SET_CHILD_SUBREAPER, 1), "prctl");
    inherited_ = children();

    pipe_ends lifeline;
    group_ = checked(::fork(), "cannot start a process");
    if (group_ == 0) guard(lifeline);
    checked(::setpgid(group_, group_), "setpgid");
    lifeline_ = std::move(lifeline.in);
  }

  process_family(const process_family&) = delete;
  process_family& operator=(const process_family&) = delete;
  ~process_family() { kill_all(); }

  /// A signalfd for SIGCHLD and for the requests to stop.
  int signals() const { return signals_.get(); }

  /// A program that cannot be started ends with status 126 or 127, as in a shell.
  pid_t start(std::vector<std::string> command, const variables& extra, bool has_input,
              const owned_descriptor& output, const owned_descriptor& errors) {
    const pid_t parent = ::getpid();
    const pid_t child = checked(::fork(), "cannot start a process");
    if (child != 0) {
      ::setpgid(child, group_);  // Both sides do it. This one fails if the child has got further.
      return child;
    }
    const int input = has_input ? STDIN_FILENO : ::open("/dev/null", O_RDONLY | O_CLOEXEC);
    bool ready = ::setpgid(0, group_) == 0 && ::prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 &&
                 ::getppid() == parent && ::dup2(input, STDIN_FILENO) >= 0 &&
                 ::dup2(output.get(), STDOUT_FILENO) >= 0 &&
                 ::dup2(errors.get(), STDERR_FILENO) >= 0 &&
                 ::sigprocmask(SIG_SETMASK, &original_mask_, nullptr) == 0;
    for (const auto& [name, value] : extra) {
      ready = ready && ::setenv(name.c_str(), value.c_str(), 1) == 0;
    }
    std::vector<char*> arguments(command.size() + 1);
    for (std::size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();
    if (ready) ::execvp(arguments[0], arguments.data());
    const int cause = errno;
    std::fprintf(stderr, "usbrdma: cannot start '%s': %s\n", printable(command[0]).c_str(),
                 std::strerror(cause));
    ::_exit(cause == ENOENT ? 127 : 126);
  }

  bool is_in_group(pid_t child) const { return ::getpgid(child) == group_; }

  /// Signals the group, and wakes those that are stopped so that they can obey.
  void signal(int number) {
    if (group_ == 0) return;
    ::kill(-group_, number);
    ::kill(-group_, SIGCONT);
    if (number == SIGKILL) group_ = 0;  // The guard is gone, so the number may be used again.
  }

  void kill_all() noexcept {
    signal(SIGKILL);
    // Each death can hand us another generation.
    for (bool found = true; found;) {
      found = false;
      for (const pid_t child : children()) {
        if (std::ranges::count(inherited_, child) != 0) continue;
        if (::kill(child, SIGKILL) == 0) found = ::waitpid(child, nullptr, 0) == child;
      }
    }
  }

 private:
  [[noreturn]] static void guard(const pipe_ends& lifeline) {
    sigset_t all;
    sigfillset(&all);
    ::sigprocmask(SIG_BLOCK, &all, nullptr);
    if (::setpgid(0, 0) != 0) ::_exit(1);
    ::close(lifeline.in.get());
    for (char byte = 0; ::read(lifeline.out.get(), &byte, 1) > 0;) continue;
    ::kill(0, SIGKILL);
    ::_exit(1);
  }

  static std::vector<pid_t> children() {
    std::vector<pid_t> found;
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
      const auto id = static_cast<pid_t>(std::atol(entry.path().filename().c_str()));
      siginfo_t state{};
      // Only the parent may wait, and WNOWAIT leaves the child as it is.
      if (id > 0 &&
          ::waitid(P_PID, static_cast<id_t>(id), &state, WEXITED | WNOHANG | WNOWAIT) == 0) {
        found.push_back(id);
      }
    }
    return found;
  }

  sigset_t original_mask_{};
  owned_descriptor signals_;
  owned_descriptor lifeline_;
  pid_t group_ = 0;
  std::vector<pid_t> inherited_;  // From a shell that exec'd us, and not ours to kill.
};

}  // namespace cli
