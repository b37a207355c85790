#pragma once

#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <iterator>

#include "support/test.hpp"

namespace test {

/// A forked copy of the test that runs one function. Fork before making a context or a thread.
/// Assertions in the child are lost, so it reports by throwing, which gives exit status 1.
class child_process {
 public:
  template <class Body>
  explicit child_process(Body body) {
    std::fflush(nullptr);
    id_ = ::fork();
    REQUIRE(id_ >= 0);
    if (id_ != 0) return;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (const int number : {SIGABRT, SIGSEGV, SIGTERM}) std::signal(number, SIG_DFL);
    try {
      body();
      ::_exit(0);
    } catch (const std::exception& failure) {
      std::fprintf(stderr, "child process: %s\n", failure.what());
    } catch (...) {
      std::fprintf(stderr, "child process: an assertion failed\n");
    }
    ::_exit(1);
  }

  child_process(const child_process&) = delete;
  child_process& operator=(const child_process&) = delete;

  ~child_process() {
    signal(SIGKILL);
    wait();
  }

  pid_t id() const { return id_; }

  void signal(int number) const {
    if (id_ > 0) CHECK(::kill(id_, number) == 0);
  }

  /// The exit status, or 128 plus the signal.
  int wait() {
    int status = 0;
    while (id_ > 0 && ::waitpid(id_, &status, 0) < 0 && errno == EINTR) continue;
    if (std::exchange(id_, 0) > 0) {
      status_ = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    }
    return status_;
  }

 private:
  pid_t id_ = 0;
  int status_ = -1;
};

/// Carries short lines between a test and its child.
class line_pipe {
 public:
  line_pipe() {
    std::array<int, 2> ends{};
    REQUIRE(::pipe(ends.data()) == 0);
    in_ = ur::detail::descriptor(ends[0]);
    out_ = ur::detail::descriptor(ends[1]);
  }

  void put(std::string line) const {
    line += '\n';
    ur::detail::check(::write(out_.get(), line.data(), line.size()), "write");
  }

  /// Sends this process's standard error here.
  void take_errors() const { ur::detail::check(::dup2(out_.get(), STDERR_FILENO), "dup2"); }

  /// Blocks, for at most a minute.
  std::string get() const {
    std::string line;
    for (char letter = 0;;) {
      pollfd ready{.fd = in_.get(), .events = POLLIN, .revents = 0};
      const int count = ::poll(&ready, 1, 60'000);
      if (count < 0 && errno == EINTR) continue;
      if (count != 1 || ::read(in_.get(), &letter, 1) != 1)
        throw std::runtime_error("no line came");
      if (letter == '\n') return line;
      line += letter;
    }
  }

 private:
  ur::detail::descriptor in_;
  ur::detail::descriptor out_;
};

/// Whether `body`, in a child process, aborts after printing a line that holds `words`.
template <class Body>
bool aborts_with(std::string_view words, Body body) {
  const line_pipe errors;
  child_process child([&] {
    ur::set_log_level(ur::log_level::error);
    errors.take_errors();
    body();
    errors.put("it did not abort");
  });
  const std::string line = errors.get();
  INFO(line);
  CHECK(line.find(words) != std::string::npos);
  return child.wait() == 128 + SIGABRT;
}

inline std::ptrdiff_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

}  // namespace test
