#pragma once

#include "group/ranks.hpp"
#include "support/hosts.hpp"

namespace test {

/// Hosts made by scripts/cables, with one rank on each.
class cabled_hosts {
 public:
  using body = std::function<ur::task<>(ur::group&, const rank_process&)>;

  /// False, with a note that the test is skipped, where hosts cannot be made.
  bool make(const std::vector<std::string>& command) {
    if (hosts::available()) bed_ = std::make_unique<hosts>(line_of(command));
    return bed_ != nullptr;
  }

  void change(const std::vector<std::string>& command) const { (*bed_)(line_of(command)); }

  std::vector<std::uint64_t> bytes_sent(int host) const { return bed_->bytes_sent(host); }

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
    const auto enter = [this] { bed_->enter(static_cast<int>(ranks.size())); };
    ranks.push_back(std::make_unique<rank_process>(life, enter));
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
  static std::string line_of(const std::vector<std::string>& words) {
    std::string line;
    for (const std::string& word : words) line += word + " ";
    return line;
  }

  std::unique_ptr<hosts> bed_;
};

}  // namespace test
