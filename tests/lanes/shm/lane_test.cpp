#include <algorithm>
#include <thread>

#include "ends.hpp"
#include "support/process.hpp"

namespace shm_test {
namespace {

constexpr std::size_t mib = 1 << 20;
constexpr std::byte poison{0xff};

ur::context_options never_spinning() {
  ur::context_options options;
  options.spin = 0us;
  return options;
}

void write_header(detail::shm_pipe& pipe, std::uint32_t kind, std::uint32_t size,
                  std::size_t at = 0) {
  detail::shm_word(pipe.ring[at / 8]).store(std::uint64_t{size} << 32 | kind);
}

}  // namespace

// There is no timer to hide a lost wake-up.
TEST_CASE("bytes cut anyhow cross a shm lane both ways, while each end sleeps whenever it can") {
  constexpr std::size_t size = 12 * mib;
  const std::uint64_t seed = test::seed();
  auto connections = run_handshake();
  const auto run_side = [&](detail::shm_connection& connection) {
    const std::size_t side = connection.side;
    ur::context ctx(never_spinning());
    auto data = ctx.allocate<std::byte>(size);
    fill_with_pattern(data, seed + side);
    std::mt19937_64 random(seed + side);
    end self(ctx, std::move(connection), size);
    self.next_cut = [&] { return random() % (std::size_t{2} << random() % 20); };
    self.send(data);
    self.run_until([&] { return self.finished(); });
    fill_with_pattern(data, seed + 1 - side);
    CHECK(same_bytes(self.inbox, data));
  };
  const std::jthread other([&] { run_side(std::get<1>(connections)); });
  run_side(std::get<0>(connections));
}

TEST_CASE("short records of whole words arrive intact, round the ring's end and when it is full") {
  std::mt19937_64 random(test::seed());
  two_ends lane(6 * mib);
  lane.writer.next_cut = [&] { return 8 * (1 + (random() % 13)); };
  CHECK(lane.transfer(lane.data));
}

TEST_CASE("a large region is copied once, and other memory goes through the ring") {
  two_ends from_region(3 * mib + 5);
  CHECK(from_region.transfer(from_region.data));
  CHECK(from_region.reader.copied_once == from_region.data.size());

  two_ends from_vector(3 * mib + 5);
  const std::vector plain(from_vector.data.begin(), from_vector.data.end());
  CHECK(from_vector.transfer(plain));
  CHECK(from_vector.reader.copied_once == 0);
}

TEST_CASE("the ring takes over where the single copy cannot be made") {
  const auto check = [](auto obstruct) {
    const std::jthread confined([&] {
      two_ends lane(2 * mib);
      obstruct(lane);
      CHECK(lane.transfer(lane.data));
      CHECK(lane.reader.copied_once == 0);
    });
  };
  check([](two_ends& lane) { lane.reader.offers_landing = false; });
  check([](two_ends& /*lane*/) { forbid_single_copy(); });

  const std::jthread from_the_start([] {
    forbid_single_copy();
    auto connections = run_handshake();
    CHECK_FALSE(std::get<0>(connections).token.has_value());
    two_ends lane(2 * mib, std::move(connections));
    CHECK(lane.transfer(lane.data));
  });
}

TEST_CASE("a buffer that is taken back and overwritten at any moment never reaches the reader") {
  constexpr std::size_t size = 4 * mib;
  std::mt19937_64 random(test::seed());
  std::vector<std::byte> truth(size);
  fill_with_pattern(truth, random());
  ur::context ctx;
  auto offered = ctx.allocate<std::byte>(size);

  for (int round = 0; round != 40; ++round) {
    auto connections = run_handshake();
    std::atomic<bool> reading = false;
    const std::jthread other([&] {
      ur::context own;
      end reader(own, std::move(std::get<1>(connections)), size);
      reading = true;
      reader.run_until([&] { return reader.finished(); });
      CHECK(same_bytes(reader.inbox, truth));
    });
    std::memcpy(offered.data(), truth.data(), size);
    end writer(ctx, std::move(std::get<0>(connections)));
    while (!reading) std::this_thread::yield();

    writer.send(offered);
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 500));
    writer.lane.recall();
    // Overwrite each slice from its end, so as to cross a copy that might be under way.
    for (std::size_t page = size / 4096; page-- != 0;) {
      offered[page % 4 * mib + page / 4 * 4096] = poison;
    }
    writer.unsent = truth;
    writer.run_until([&] { return writer.finished(); });
  }
}

TEST_CASE("a reader that is stopped in a slice neither holds up a recall nor copies after it") {
  const detail::shm_segment segment(detail::shm_segment::make_file());
  detail::shm_token_page page(7);
  const detail::shm_peer_memory self{::getpid(), page.token()};
  detail::cma_sender sender(segment.pipe(0), std::move(page));
  const std::vector<std::byte> source(100, poison);
  std::vector<std::byte> target(100);

  const detail::cma_offer offer = sender.make_offer(source);
  segment.pipe(0).offer =
      detail::cma_offer_state{offer.serial, detail::cma_offer_state::phase::copying, 40}.word();
  CHECK(sender.recall().copied == 40);
  CHECK_FALSE(self.copy(target, offer.address).has_value());
  CHECK(std::ranges::count(target, poison) == 0);
  CHECK_FALSE(sender.enabled());
}

TEST_CASE("a slice does not count if its offer ended while it was being copied") {
  // The copy overwrites the offer's state word, with what a recall would have written.
  const detail::shm_segment segment(detail::shm_segment::make_file());
  detail::shm_pipe& pipe = segment.pipe(0);
  const detail::shm_token_page page(7);
  detail::cma_sender sender(pipe, std::nullopt);
  detail::cma_receiver receiver(pipe, detail::shm_peer_memory{::getpid(), page.token()});
  const std::array ended{
      detail::cma_offer_state{1, detail::cma_offer_state::phase::ended, 0}.word()};
  receiver.accept(sender.make_offer(std::as_bytes(std::span(ended))));
  CHECK(receiver.copy(std::as_writable_bytes(std::span(&pipe.offer, 1))) == 0);
  CHECK(pipe.offer == ended[0]);
}

TEST_CASE("a fence takes an offer back") {
  two_ends lane(2 * mib);
  lane.writer.send(lane.data);
  CHECK(lane.writer.lane.fence());
  lane.reader.run_until([&] { return !lane.reader.failure.empty(); });
  CHECK(lane.reader.filled == 0);
  CHECK(lane.writer.failure.empty());
}

TEST_CASE("what was sent before a fence arrives, unless it may hold writes that were taken back") {
  for (const bool checks_stale_writes : {false, true}) {
    two_ends lane(1000);
    lane.reader.checks_stale_writes = checks_stale_writes;
    lane.writer.send(lane.data);
    lane.writer.lane.fence();
    lane.reader.run_until([&] { return !lane.reader.failure.empty(); });
    CHECK(lane.reader.filled == (checks_stale_writes ? 0 : 1000));
  }
}

TEST_CASE("a malformed record in shared memory fails the lane") {
  constexpr std::uint32_t ring = detail::shm_pipe::size;
  using header = std::pair<std::uint32_t, std::uint32_t>;
  for (const auto& [kind, size] : {header{1, 0}, {1, ring - 7}, {1, UINT32_MAX}, {2, 8}, {3, 8}}) {
    two_ends lane(100);
    write_header(*lane.writer.out, kind, size);
    lane.reader.run_until([&] { return !lane.reader.failure.empty(); });
    CHECK(lane.reader.failure.find("malformed record") != std::string::npos);
    CHECK(lane.reader.filled == 0);
  }
}

TEST_CASE("a ring of noise and forged offers is read up to the record that would overrun it") {
  constexpr std::size_t ring = detail::shm_pipe::size;
  std::mt19937_64 random(test::seed());
  for (int round = 0; round != 20; ++round) {
    two_ends lane(ring);
    detail::shm_pipe& pipe = *lane.writer.out;
    std::ranges::generate(pipe.ring, std::ref(random));
    pipe.offer = random();
    std::size_t at = 0;
    std::size_t sound = 0;
    for (;;) {
      const bool is_offer = random() % 4 == 0;
      const std::size_t size = is_offer ? sizeof(detail::cma_offer) : 1 + random() % 9000;
      const std::size_t next = at + detail::round_up(8 + size, detail::shm_pipe::cell);
      if (next >= ring) break;
      write_header(pipe, is_offer ? 2 : 1, size, std::exchange(at, next));
      if (!is_offer) sound += size;
    }
    write_header(pipe, 1, ring - at - 7, at);
    lane.reader.run_until([&] { return !lane.reader.failure.empty(); });
    CHECK(lane.reader.failure.find("malformed record") != std::string::npos);
    CHECK(lane.reader.filled == sound);
  }
}

TEST_CASE("an offer of an address that is not mapped delivers nothing") {
  two_ends lane(100);
  detail::shm_pipe& pipe = *lane.writer.out;
  const detail::cma_offer offer{.address = 4096, .size = UINT32_MAX, .serial = 1};
  pipe.offer = detail::cma_offer_state{1, detail::cma_offer_state::phase::open, 0}.word();
  std::memcpy(&pipe.ring[1], &offer, sizeof offer);
  write_header(pipe, 2, sizeof offer);
  const auto ended = detail::cma_offer_state{1, detail::cma_offer_state::phase::ended, 0}.word();
  lane.reader.run_until([&] { return pipe.offer == ended; });
  CHECK(lane.reader.filled == 0);
}

TEST_CASE("a peer that acknowledges what was never sent fails the lane") {
  for (const int lie : {0, 1, 2}) {
    ur::context ctx;
    auto connections = run_handshake();
    const auto data = ctx.allocate<std::byte>(lie == 2 ? mib : mib / 2);
    end writer(ctx, std::move(std::get<0>(connections)));
    writer.send(data);
    if (lie == 0) writer.out->consumed = mib;
    if (lie == 1) writer.out->consumed = 1;
    if (lie == 2) {
      writer.out->offer =
          detail::cma_offer_state{1, detail::cma_offer_state::phase::ended, 2 * mib}.word();
    }
    writer.run_until([&] { return !writer.failure.empty(); });
    CHECK(writer.failure.find("unsent bytes") != std::string::npos);
  }
}

TEST_CASE("an end that waits for a peer sleeps, and is woken when that peer is killed") {
  auto connections = run_handshake();
  std::get<1>(connections).socket.inherit_on_fork();
  const test::child_process peer([] { ::pause(); });
  std::get<1>(connections).socket = {};  // Only the child holds that end now.

  ur::context ctx;
  const auto data = ctx.allocate<std::byte>(2 * mib);
  end self(ctx, std::move(std::get<0>(connections)));
  self.send(data);
  const std::clock_t before = std::clock();
  ctx.run(ctx.sleep(300ms));
  CHECK(std::clock() - before < CLOCKS_PER_SEC / 20);
  CHECK(self.failure.empty());

  peer.signal(SIGKILL);
  self.run_until([&] { return !self.failure.empty(); });
  CHECK(self.cause == ur::detail::lane_failure::kind::peer_reset);
}

}  // namespace shm_test
