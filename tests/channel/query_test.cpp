#include <fstream>
#include <set>

#include <usbrdma/io/socket.hpp>

#include "channel/faults.hpp"
#include "support/hosts.hpp"

namespace {

using ur::detail::liveness_key;
using ur::detail::liveness_message;
using liveness_kind = liveness_message::kind;

/// Stands for a shared key where libsodium is not linked.
class constant_authenticator final : public ur::authenticator {
 public:
  proof sign(std::span<const std::byte> /*transcript*/) const override { return {std::byte{7}}; }

  bool verify(std::span<const std::byte> transcript, const proof& given) const override {
    return given == sign(transcript);
  }
};

/// The callers whose connections to `port` have at least `count` bytes unread.
std::set<std::string> callers_with_unread(unsigned long port, unsigned long count) {
  const auto after_colon = [](const std::string& field) {
    return std::stoul(field.substr(field.find(':') + 1), nullptr, 16);
  };
  std::set<std::string> callers;
  std::ifstream table("/proc/net/tcp");
  std::string rest;
  for (std::string slot, local, remote, state, queues;
       std::getline(table, rest) && table >> slot >> local >> remote >> state >> queues;) {
    if (after_colon(local) == port && after_colon(queues) >= count) callers.insert(remote);
  }
  return callers;
}

/// A listener with one channel. Its loop runs only inside `accept`, or when a test runs it.
class absent_listener {
 public:
  explicit absent_listener(const std::shared_ptr<const ur::authenticator>& key = nullptr)
      : place_(place_with(key)) {}

  ur::task_handle<ur::channel> connect() {
    return running.start(ur::connect(running, address_, place_.client));
  }

  /// Also waits until the caller's introduction, which is longer than a query, has arrived.
  ur::task_handle<ur::channel> begin_handshake() {
    const unsigned long port = std::stoul(address_.substr(address_.rfind(':') + 1));
    const std::set<std::string> earlier = callers_with_unread(port, 0);
    auto connecting = connect();
    running.run(test::eventually(running, [&] {
      return !std::ranges::includes(earlier, callers_with_unread(port, liveness_message::size + 1));
    }));
    return connecting;
  }

  test::channel_pair accept(ur::task_handle<ur::channel> connecting) {
    auto accepting = away.start(listening_.accept());
    REQUIRE(test::becomes_true([&] { return connecting.test() + accepting.test() == 2; }));
    return {connecting.get(), accepting.get()};
  }

  ur::socket call() { return running.run(ur::socket::connect(running, address_)); }
  ur::detail::connection& client() { return *ur::detail::internal::state(ends_.client); }

  /// Whether the heartbeat thread answers, as opposed to hanging up.
  bool answers(const liveness_key& key) {
    ur::socket caller = call();
    REQUIRE(key.sign(liveness_kind::query, false, 1).try_send(caller.native_handle()));
    std::array<std::byte, liveness_message::size> answer{};
    const auto size = running.run(ur::attempt(ur::with_timeout(caller.recv_some(answer), 20s)));
    CHECK((size.code() != ur::errc::timed_out));
    return size && size.value() == answer.size();
  }

  ur::context away;
  ur::context running;

 private:
  static test::meeting place_with(const std::shared_ptr<const ur::authenticator>& key) {
    test::meeting place = test::with_peer_timeout(test::one_tcp_lane(), 2s);
    place.client.connect_timeout = 100s;
    place.client.authenticator = place.server.authenticator = key;
    return place;
  }

  test::meeting place_;
  ur::listener listening_ = ur::listen(away, place_.address, place_.server);
  std::string address_ = listening_.addresses().front();
  test::channel_pair ends_ = accept(connect());
};

}  // namespace

TEST_CASE("siphash gives the reference implementation's results") {
  const std::array<std::uint64_t, 2> counting{0x0706050403020100, 0x0f0e0d0c0b0a0908};
  CHECK(ur::detail::siphash(counting, {}) == 0x726fdb47dd0e0e31);
  CHECK(ur::detail::siphash(counting, std::span(counting).first(1)) == 0x93f5f5799a932462);
  CHECK(ur::detail::siphash(counting, counting) == 0x3f2acc7f57c29bdb);
}

TEST_CASE("while its loop is away a listener answers only true queries, and keeps other callers") {
  const auto key = std::make_shared<constant_authenticator>();
  absent_listener bed(key);
  auto second = bed.connect();
  const ur::detail::session_token token = bed.client().token();
  CHECK(bed.answers(liveness_key(token, key.get())));
  CHECK_FALSE(bed.answers(liveness_key(token, nullptr)));
  CHECK(bed.accept(std::move(second)).server.peer_id() == "client");
}

TEST_CASE("idle callers keep neither a query nor a channel from a listener whose loop is away") {
  absent_listener bed;
  auto second = bed.begin_handshake();
  std::vector<ur::socket> idle;
  REQUIRE(bed.answers(bed.client().heartbeats().key()));
  for (int count = 0; count < 100; ++count) idle.push_back(bed.call());
  CHECK(bed.answers(bed.client().heartbeats().key()));
  CHECK(bed.accept(std::move(second)).server.peer_id() == "client");
}

TEST_CASE("a listener serves the callers that were held as soon as its loop is back") {
  absent_listener bed;
  ur::socket caller = bed.call();
  ur::detail::record_writer no_version;
  no_version.put(std::uint32_t{8}).put(std::uint32_t{0}).put(ur::detail::handshake::magic);
  bed.running.run(caller.send(no_version.data()));
  // Callers are accepted in order, so the first is held once this one has its answer.
  REQUIRE(bed.answers(bed.client().heartbeats().key()));
  for (int pass = 0; pass < 20; ++pass) bed.away.run(bed.away.sleep(1ms));
  char refusal = 0;
  CHECK(::recv(caller.native_handle(), &refusal, 1, MSG_DONTWAIT) == 1);
}

TEST_CASE("an echo or a recording of a liveness answer is no sign of life") {
  const liveness_key key({1, {2, 3}}, nullptr);
  const ur::detail::socket_address::octets loopback{0, 0, 0,    0,    0,   0, 0, 0,
                                                    0, 0, 0xff, 0xff, 127, 0, 0, 1};
  const ur::detail::descriptor door = ur::detail::listen_at({loopback, 0});
  const ur::detail::socket_address address = ur::detail::local_address_of(door.get());
  ur::detail::query_client client(key, 1s);
  client.add_address("", address, address);

  ur::detail::time_point now = ur::detail::clock::now();
  const auto counts = [&](const auto& answer_to) {
    now += 10s;
    ur::detail::descriptor caller;
    std::optional<liveness_message> query;
    REQUIRE(test::becomes_true([&] {
      client.poll(now, false);
      if (!caller) caller = ur::detail::try_accept(door.get());
      if (caller) query = liveness_message::peek(caller.get(), liveness_kind::query);
      return query.has_value();
    }));
    REQUIRE(answer_to(*query).try_send(caller.get()));
    // The client hangs up on a false answer, and confirms a true one.
    REQUIRE(test::becomes_true([&] {
      client.poll(now, false);
      return client.answered().away == now ||
             ur::detail::tcp_state_of(caller.get()) != TCP_ESTABLISHED;
    }));
    return client.answered().any == now;
  };
  liveness_message recorded;
  CHECK(counts([&](const liveness_message& query) {
    return recorded = key.sign(liveness_kind::answer, true, 0, query);
  }));
  CHECK_FALSE(counts([&](const liveness_message& /*query*/) { return recorded; }));
  CHECK_FALSE(counts([](liveness_message echo) {
    echo.what = liveness_kind::answer;
    echo.is_away = true;
    return echo;
  }));
}

ASYNC_TEST("a recording of a liveness query and its confirmation is no sign of life") {
  const test::meeting place = test::with_peer_timeout(test::one_tcp_lane(), 100s);
  test::channel_pair ends = co_await test::connect_pair(ctx, place);
  ur::detail::connection& server = *ur::detail::internal::state(ends.server);
  // A heartbeat shows only if it is later than the last packet.
  while (server.protocol().last_packet() >= server.loop().now()) co_await ctx.sleep(1ms);
  ur::detail::heartbeat_set& heartbeats = server.heartbeats();
  const liveness_message query = heartbeats.key().sign(liveness_kind::query, true, 1);
  const liveness_message answer = heartbeats.answer(query).value();
  const liveness_message confirmation =
      heartbeats.key().sign(liveness_kind::confirmation, true, 0, answer);
  const ur::detail::duration before = server.protocol().peer_absence();
  heartbeats.on_confirmation(confirmation, heartbeats.answer(query).value());
  CHECK(server.protocol().peer_absence() == before);
  heartbeats.on_confirmation(confirmation, answer);
  CHECK(server.protocol().peer_absence() > before);
}
