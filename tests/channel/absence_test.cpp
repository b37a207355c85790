#include <thread>

#include "support/channels.hpp"

namespace {

/// A channel between two contexts that run only when the test polls them, and a grant on it.
class polled_pair {
 public:
  static constexpr std::size_t count = 2 << 20;

  explicit polled_pair(const test::meeting& place) {
    ur::listener listening = ur::listen(target_context, place.address, place.server);
    const std::vector<std::string> addresses = listening.addresses();
    auto accepting = target_context.start(listening.accept());
    auto connecting = writer_context.start(ur::connect(writer_context, addresses, place.client));
    finish(connecting, 0ms);
    writer.emplace(connecting.get());
    target.emplace(accepting.get());
    grant.emplace(target->expose(exposed, ur::access::write));
  }

  /// Makes one pass of each loop at a time, with `computing` in between, until the writer's `task`
  /// has ended. Returns how many.
  template <class T>
  int finish(const ur::task_handle<T>& task, std::chrono::milliseconds computing) {
    const auto deadline = std::chrono::steady_clock::now() + 60s;
    int passes = 0;
    for (; !task.test(); ++passes) {
      if (std::chrono::steady_clock::now() > deadline) FAIL("the task does not end");
      target_context.poll();
      std::this_thread::sleep_for(computing);
    }
    return passes;
  }

  int write(std::uint32_t seed, std::chrono::milliseconds computing) {
    test::fill(source, seed);
    auto writing = writer_context.start(writer->write(source, grant->remote()));
    const int passes = finish(writing, computing);
    writing.get();
    CHECK(test::holds(exposed, seed));
    return passes;
  }

  void check_no_lane_was_lost() const {
    for (const ur::lane_info& lane : writer->lanes())
      CHECK((lane.state != ur::lane_state::down && lane.recoveries == 0));
  }

  ur::context writer_context;
  ur::context target_context;
  std::vector<std::uint32_t> source = std::vector<std::uint32_t>(count);
  ur::region<std::uint32_t> exposed = target_context.allocate<std::uint32_t>(count);
  std::optional<ur::channel> writer;
  std::optional<ur::channel> target;
  std::optional<ur::grant<std::uint32_t>> grant;
};

}  // namespace

TEST_CASE("loops that compute between passes move a socket buffer's worth in each") {
  for (const test::meeting& place : {test::one_tcp_lane(), test::three_tcp_lanes()}) {
    polled_pair pair(place);
    CHECK(pair.write(1, 30ms) < 40);
    pair.check_no_lane_was_lost();
  }
}

TEST_CASE("a write that times out while the peer computes costs no lane, and overwrites nothing") {
  for (const test::meeting& place : {test::three_tcp_lanes(), test::meeting("127.0.0.1:0", "")}) {
    polled_pair pair(place);
    pair.write(1, 0ms);
    test::fill(pair.source, 2);
    const auto write_alone = [&] {
      pair.writer_context.run(
          ur::with_timeout(pair.writer->write(pair.source, pair.grant->remote()), 10ms));
    };
    test::throws(write_alone, ur::errc::timed_out, "write to");
    pair.write(3, 0ms);
    pair.check_no_lane_was_lost();
  }
}
