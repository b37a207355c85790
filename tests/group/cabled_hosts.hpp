#pragma once

#include <spawn.h>

#include "group/ranks.hpp"

namespace test {

/// Hosts made by scripts/cables, with one rank on each.
class cabled_hosts {
 public:
  using body = std::function<ur::task<>(ur::group&, const rank_process&)>;

  cabled_hosts() = default;
  cabled_hosts(const cabled_hosts&) = delete;
  cabled_hosts& operator=(const cabled_hosts&) = delete;
  ~cabled_hosts() {
    ranks.clear();
    run({"down"});
  }

  /// False, with a note that the test is skipped, where hosts cannot be made.
  bool make(const std::vector<std::string>& command) {
    if (run(command)) return true;
    std::puts("SKIPPED: making test hosts needs root, or scripts/cables --sandbox");
    return false;
  }

  void change(const std::vector<std::string>& command) { REQUIRE(run(command)); }

  /// Starts the next rank of `size`. `prepare` runs in its process before it joins.
  void start(int size, const std::string& coordinator, const body& work,
             const std::function<void(ur::join_options&)>& prepare = {}) {
    ur::join_options options = rank_options(size)[ranks.size()];
    options.coordinator = coordinator + ":7471";
    const auto life = [&](ur::context& ctx, const rank_process& self) -> ur::task<> {
      if (prepare) prepare(options);
      ur::group world = co_await ur::join(ctx, options);
      co_await work(world, self);
      co_await world.close();
      self.report("done");
    };
    const std::string network = ur::detail::concat("/run/netns/", name_, "-", ranks.size());
    ranks.push_back(std::make_unique<rank_process>(life, network));
  }

  /// Starts a rank on each host of a chain or ring, which knows only the host before it.
  void start_along(int size, const body& work,
                   const std::function<void(ur::join_options&)>& prepare = {}) {
    for (int rank = 0; rank < size; ++rank) {
      start(size, ur::detail::concat("10.88.", std::max(rank - 1, 0), ".1"), work, prepare);
    }
  }

  void expect(const std::string& report) const {
    for (const auto& rank : ranks) REQUIRE(rank->next_report() == report);
  }

  rank_processes ranks;

 private:
  bool run(std::vector<std::string> words) const {
    words.insert(words.begin(), {SOURCE_ROOT "/scripts/cables", name_});
    std::vector<char*> arguments;
    arguments.reserve(words.size() + 1);
    for (std::string& word : words) arguments.push_back(word.data());
    arguments.push_back(nullptr);
    pid_t child = 0;
    int status = -1;
    return ::posix_spawn(&child, arguments[0], nullptr, nullptr, arguments.data(), environ) == 0 &&
           ::waitpid(child, &status, 0) == child && status == 0;
  }

  std::string name_ = "group" + std::to_string(::getpid());
};

}  // namespace test
