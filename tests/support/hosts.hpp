#pragma once

#include <fcntl.h>
#include <sched.h>
#include <sys/resource.h>

#include <array>
#include <cstdio>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "support/test.hpp"

namespace test {

/// Test hosts from scripts/cables, which last as long as this does.
class hosts {
 public:
  /// Says why, if there can be none. The test then returns.
  static bool available() {
    if (::geteuid() != 0)
      std::printf("SKIPPED: test hosts need root, or scripts/cables --sandbox\n");
    return ::geteuid() == 0;
  }

  /// `layout` is a command such as "up 1gbit 1gbit".
  explicit hosts(const std::string& layout) { (*this)(layout); }
  hosts(const hosts&) = delete;
  hosts& operator=(const hosts&) = delete;
  ~hosts() { CHECK(run("down").first == 0); }

  /// Runs a command of scripts/cables, and returns what it printed.
  std::string operator()(const std::string& command) const {
    const auto [status, output] = run(command);
    REQUIRE_MESSAGE(status == 0, command);
    return output;
  }

  /// The name of a host's network namespace.
  std::string name_of(int host) const { return name_ + "-" + std::to_string(host); }

  /// Moves the calling thread into a host.
  void enter(int host) const {
    const std::string path = "/run/netns/" + name_of(host);
    const ur::detail::descriptor space(
        ur::detail::check(::open(path.c_str(), O_RDONLY | O_CLOEXEC), "open"));
    ur::detail::check(::setns(space.get(), CLONE_NEWNET), "setns");
  }

  /// What each of a host's cables has sent.
  std::vector<std::uint64_t> bytes_sent(int host) const {
    std::istringstream lines((*this)("bytes " + std::to_string(host)));
    std::vector<std::uint64_t> counts;
    for (std::array<std::uint64_t, 3> row{}; lines >> row[0] >> row[1] >> row[2];)
      counts.push_back(row[1]);
    return counts;
  }

 private:
  std::pair<int, std::string> run(const std::string& command) const {
    const std::string line = "'" SOURCE_ROOT "/scripts/cables' " + name_ + " " + command;
    FILE* pipe = ::popen(line.c_str(), "re");  // NOLINT(cert-env33-c): the tests wrote all of it.
    if (pipe == nullptr) return {-1, ""};
    std::string output;
    for (int letter = std::fgetc(pipe); letter != EOF; letter = std::fgetc(pipe))
      output += static_cast<char>(letter);
    return {::pclose(pipe), output};
  }

  std::string name_ = "test" + std::to_string(::getpid());
};

/// Holds the process to the usual 1,024 descriptors for as long as it lasts.
class usual_descriptor_limit {
 public:
  usual_descriptor_limit() {
    ur::detail::check(::getrlimit(RLIMIT_NOFILE, &before_), "getrlimit");
    const rlimit usual{1024, before_.rlim_max};
    ur::detail::check(::setrlimit(RLIMIT_NOFILE, &usual), "setrlimit");
  }

  usual_descriptor_limit(const usual_descriptor_limit&) = delete;
  usual_descriptor_limit& operator=(const usual_descriptor_limit&) = delete;
  ~usual_descriptor_limit() { CHECK(::setrlimit(RLIMIT_NOFILE, &before_) == 0); }

 private:
  rlimit before_{};
};

/// Blocks until `condition()` holds, and says whether it did.
template <class Condition>
bool becomes_true(Condition condition, std::chrono::seconds limit = 40s) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (!condition()) {
    if (std::chrono::steady_clock::now() >= deadline) return false;
    std::this_thread::sleep_for(5ms);
  }
  return true;
}

}  // namespace test
