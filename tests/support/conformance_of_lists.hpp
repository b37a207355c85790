#pragma once

#include <algorithm>
#include <array>
#include <random>
#include <vector>

#include "support/conformance_fixture.hpp"

// What every kind of lane must do with lists of extents and of buffers.
namespace test::conformance {

/// Extents from shuffled blocks to shuffled blocks. Each leaves the end of its block out.
inline std::vector<ur::extent> shuffled_blocks(std::size_t count, std::size_t block,
                                               std::mt19937_64& random) {
  std::vector<ur::extent> list;
  for (std::size_t i = 0; i < count; ++i) list.push_back({0, i * block, block - 1 - (i % 3)});
  std::shuffle(list.begin(), list.end(), random);
  for (std::size_t i = 0; i < count; ++i) list[i].local = i * block;
  std::shuffle(list.begin(), list.end(), random);
  return list;
}

/// What `to` should hold once `list` has been written to it, or read into it, from `from`.
inline std::vector<std::uint32_t> after(const std::vector<ur::extent>& list, bool writing,
                                        const words& from, const words& to) {
  std::vector<std::uint32_t> result(to.begin(), to.end());
  for (const ur::extent& each : list) {
    std::copy_n(&from[writing ? each.local : each.remote], each.count,
                &result[writing ? each.remote : each.local]);
  }
  return result;
}

inline bool equal(const std::vector<std::uint32_t>& expected, const words& memory) {
  return std::equal(expected.begin(), expected.end(), memory.begin());
}

inline ur::task<> extents_land_before_their_notice(fixture& f) {
  std::mt19937_64 random(seed());
  words near = f.make(f.large, 0);
  words far = f.make(f.large, 0);
  ur::grant<std::uint32_t> grant = f.server.expose(far, ur::access::read_write);
  co_await f.server.send_value(grant.remote());
  const auto target = co_await f.client.recv_value<ur::remote<std::uint32_t>>();
  std::vector<std::uint32_t> expected;
  const auto take_notice = [&](const words& filled) -> ur::task<> {
    const int value = co_await f.server.recv_value<int>(ur::tag{5});
    CHECK(value == 42);
    CHECK(equal(expected, filled));
  };
  const auto break_a_lane = [&](bool really) -> ur::task<> {
    co_await f.ctx.sleep(0ms);
    for (const ur::lane_info& lane : f.client.lanes()) {
      if (lane.state == ur::lane_state::up && std::exchange(really, false))
        break_lane(f.client, lane.name);
    }
  };
  const ur::notice done{ur::tag{5}, 42};
  const std::array<std::size_t, 4> blocks{3, 1024, f.large / 3, 700};
  for (const std::size_t block : blocks) {
    CAPTURE(block);
    const auto list = shuffled_blocks(std::min(f.large / block, f.large / 400), block, random);
    fill(near, 1);
    fill(far, 2);
    expected = after(list, true, near, far);
    co_await ur::when_all(f.client.write(near, target, list, done), take_notice(far),
                          break_a_lane(block == blocks.back()));
    fill(far, 3);
    expected = after(list, false, far, near);
    co_await ur::when_all(f.client.read(near, target, list, done), take_notice(near));
  }
}

/// Cancels `start()` after one pass of the loop. A pass that follows a pause of the machine is long
/// enough to finish it, and then this takes its notice and tries again.
template <class Start>
ur::task<> cancel_after_one_pass(fixture& f, Start start, ur::tag notice_label) {
  for (int tries = 0; tries < 10; ++tries) {
    const auto first = co_await ur::when_any(start(), f.ctx.sleep(0ms));
    if (!std::get<0>(first)) co_return;
    co_await f.server.recv_value<int>(notice_label);
  }
  FAIL_CHECK("it always finished in one pass");
}

inline ur::task<> cancelled_extents_stop(fixture& f) {
  std::mt19937_64 random(seed());
  words near = f.make(f.large, 1);
  words far = f.make(f.large, 2);
  ur::grant<std::uint32_t> grant = f.server.expose(far, ur::access::read_write);
  co_await f.server.send_value(grant.remote());
  const auto target = co_await f.client.recv_value<ur::remote<std::uint32_t>>();
  // There are more than a lane takes at once.
  const auto list = shuffled_blocks(5000, f.large / 5000, random);
  const ur::notice done{ur::tag{1}, 0};
  const auto write = [&] { return f.client.write(near, target, list, done); };
  const auto read = [&] { return f.client.read(near, target, list, done); };
  co_await cancel_after_one_pass(f, write, ur::tag{1});
  co_await cancel_after_one_pass(f, read, ur::tag{1});
  fill(near, 3);
  co_await f.client.send_value(0, ur::tag{2});
  const ur::message_info first = co_await f.server.probe(ur::any_tag);
  CHECK(first.label.value == 2);
  fill(far, 4);
  co_await f.ctx.sleep(20ms);
  CHECK(holds(near, 3));
  CHECK(holds(far, 4));
}

/// `count` elements in `parts` buffers, which lie in each of `pools` in turn, with gaps between.
inline std::vector<std::span<std::uint32_t>> split_over(
    std::array<std::span<std::uint32_t>, 3> pools, std::size_t count, std::size_t parts) {
  std::vector<std::span<std::uint32_t>> buffers;
  for (std::size_t i = 0; i < parts; ++i) {
    std::span<std::uint32_t>& pool = pools.at(i / 2 % pools.size());
    const std::size_t size = (count * (i + 1) / parts) - (count * i / parts);
    buffers.push_back(pool.last(size));
    pool = pool.first(pool.size() - size - 1);
  }
  return buffers;
}

inline ur::task<> any_split_of_a_message_works(fixture& f) {
  const std::size_t large = f.large / 4;
  std::vector<words> regions;
  for (int i = 0; i < 4; ++i) regions.push_back(f.make(2 * large, 0));
  std::vector<std::uint32_t> plain(4 * large);
  std::vector<std::uint32_t> whole;
  std::uint32_t salt = 0;
  const std::array<std::size_t, 3> counts{5, 2000, large};
  // Zero stands for the plain form.
  const std::array<std::array<std::size_t, 2>, 4> splits{{{0, 7}, {7, 0}, {2, 300}, {300, 1}}};
  for (const std::size_t count : counts) {
    for (const std::array<std::size_t, 2> parts : splits) {
      const auto out = split_over({regions[0], regions[1], std::span(plain).first(2 * large)},
                                  count, std::max<std::size_t>(parts[0], 1));
      const auto in = split_over({regions[2], regions[3], std::span(plain).last(2 * large)},
                                 count + 1, std::max<std::size_t>(parts[1], 1));
      whole.resize(count + 1);
      fill(whole, ++salt);
      const std::uint32_t* next = whole.data();
      for (const std::span<std::uint32_t> buffer : out)
        std::copy_n(std::exchange(next, next + buffer.size()), buffer.size(), buffer.begin());
      in.back().back() = whole.back();
      const auto send = [&]() -> ur::task<> {
        if (parts[0] == 0) co_await f.client.send(out[0]);
        if (parts[0] != 0) co_await f.client.send(out);
      };
      const auto receive = [&]() -> ur::task<std::size_t> {
        if (parts[1] == 0) co_return co_await f.server.recv(in[0]);
        co_return co_await f.server.recv(in);
      };
      const auto both = co_await ur::when_all(send(), receive());
      CHECK(std::get<1>(both) == count);
      whole.clear();
      for (const std::span<std::uint32_t> buffer : in)
        whole.insert(whole.end(), buffer.begin(), buffer.end());
      INFO(count, " elements, from ", parts[0], " buffers to ", parts[1]);
      CHECK(holds(whole, salt));
    }
  }
}

}  // namespace test::conformance
