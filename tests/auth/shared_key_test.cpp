#include <vector>

#include <usbrdma/channel/detail/setup/refusal_log.hpp>
#include <usbrdma/usbrdma.hpp>

#include "auth/key_folder.hpp"
#include "support/log_capture.hpp"

namespace {

using shared_authenticator = std::shared_ptr<const ur::authenticator>;

ur::channel_options keyed(shared_authenticator key, std::string lanes = "tcp") {
  ur::channel_options options;
  options.authenticator = std::move(key);
  options.lanes = std::move(lanes);
  return options;
}

shared_authenticator fresh_key() {
  const test::key_folder keys;
  return ur::auth::load_key(keys.generate("key"));
}

/// Connects, and checks that the channel is the next that `listener` accepts.
ur::task<std::size_t> lanes_of_a_visit(ur::context& ctx, ur::listener& listener,
                                       std::vector<std::string> addresses,
                                       shared_authenticator key) {
  ur::channel_options options = keyed(std::move(key));
  options.id = "the visitor";
  auto pair = co_await ur::when_all(ur::connect(ctx, addresses, options), listener.accept());
  auto& [caller, accepted] = pair;
  CHECK(accepted.peer_id() == "the visitor");
  co_await caller.send_value(42);
  const int number = co_await accepted.recv_value<int>();
  CHECK(number == 42);
  const std::size_t lanes = caller.lanes().size();
  co_await caller.close();
  co_return lanes;
}

/// A caller with `theirs` is refused by a listener with `ours`, which then serves a good caller.
ur::task<> refuses_then_serves(ur::context& ctx, shared_authenticator ours,
                               shared_authenticator theirs) {
  const ur::channel_options listening = keyed(ours);
  const ur::channel_options calling = keyed(theirs);
  ur::listener listener = ur::listen(ctx, "127.0.0.1:0", listening);
  co_await test::fails(ur::connect(ctx, listener.addresses().front(), calling),
                       ur::errc::authentication_failed, "key");
  co_await lanes_of_a_visit(ctx, listener, listener.addresses(), ours);
}

/// Makes proofs with one key, and accepts any: a side that does not care who its peer is.
class credulous final : public ur::authenticator {
 public:
  proof sign(std::span<const std::byte> transcript) const override {
    return key_->sign(transcript);
  }
  bool verify(std::span<const std::byte>, const proof&) const override { return true; }

 private:
  shared_authenticator key_ = fresh_key();
};

/// Passes on to a real key, and counts the proofs that it accepts, up to a quota.
class counting final : public ur::authenticator {
 public:
  explicit counting(shared_authenticator key) : key_(std::move(key)) {}

  proof sign(std::span<const std::byte> transcript) const override {
    return key_->sign(transcript);
  }

  bool verify(std::span<const std::byte> transcript, const proof& claim) const override {
    const bool good = accepted < quota && key_->verify(transcript, claim);
    accepted += good ? 1 : 0;
    return good;
  }

  std::size_t quota = SIZE_MAX;
  mutable std::size_t accepted = 0;

 private:
  shared_authenticator key_;
};

/// The first two turns of each side of a handshake: its introduction, then its signed part.
struct overheard {
  std::array<std::string, 2> caller;
  std::array<std::string, 2> listener;
};

ur::task<std::string> next_turn(ur::socket& from) {
  std::string turn(1 << 16, '\0');
  const std::size_t length = co_await from.recv_some(turn);
  turn.resize(length);
  co_return turn;
}

/// Passes a handshake on until both sides have signed, and then cuts it off.
ur::task<overheard> overhear(ur::context& ctx, ur::acceptor& acceptor, std::string address) {
  ur::socket caller = co_await acceptor.accept();
  ur::socket listener = co_await ur::socket::connect(ctx, address);
  overheard heard;
  for (std::size_t turn = 0; turn < 2; ++turn) {
    heard.caller[turn] = co_await next_turn(caller);
    co_await listener.send(heard.caller[turn]);
    heard.listener[turn] = co_await next_turn(listener);
    if (turn == 0) co_await caller.send(heard.listener[turn]);
  }
  co_return heard;
}

ur::task<> replay_to_a_caller(ur::acceptor& acceptor, const overheard& heard) {
  ur::socket caller = co_await acceptor.accept();
  for (const std::string& turn : heard.listener) {
    co_await next_turn(caller);
    co_await caller.send(turn);
  }
}

}  // namespace

ASYNC_TEST("peers with the same key connect, on every lane") {
  const shared_authenticator key = fresh_key();
  const auto calling = std::make_shared<counting>(key);
  const auto listening = std::make_shared<counting>(key);
  const ur::channel_options options = keyed(listening);
  ur::listener listener = ur::listen(ctx, "127.0.0.1:0,127.0.0.2:0,127.0.0.3:0", options);
  const std::size_t lanes = co_await lanes_of_a_visit(ctx, listener, listener.addresses(), calling);
  CHECK(lanes == 3);
  // One more for the connection that opens the channel.
  CHECK(calling->accepted > lanes);
  CHECK(listening->accepted > lanes);
}

ASYNC_TEST("a lane of any kind is refused if its own proof is, though the channel's was good") {
  const shared_authenticator key = fresh_key();
  for (const char* lanes : {"tcp", "shm"}) {
    for (const std::size_t quota : {std::size_t{1}, SIZE_MAX}) {
      CAPTURE(lanes);
      CAPTURE(quota);
      const auto checker = std::make_shared<counting>(key);
      checker->quota = quota;
      const ur::channel_options listening = keyed(checker, lanes);
      const ur::channel_options calling = keyed(key, lanes);
      ur::listener listener = ur::listen(ctx, "127.0.0.1:0", listening);
      const auto outcome =
          co_await ur::attempt(ur::connect(ctx, listener.addresses().front(), calling));
      CHECK(checker->accepted >= 1);
      CHECK(static_cast<bool>(outcome) == (quota > 1));
    }
  }
}

ASYNC_TEST("a caller that never proves anything is dropped") {
  const ur::channel_options options = keyed(fresh_key());
  ur::listener listener = ur::listen(ctx, "127.0.0.1:0", options);
  ur::socket idler = co_await ur::socket::connect(ctx, listener.addresses().front());
  std::string heard;
  for (bool open = true; open;) {
    const std::string turn = co_await next_turn(idler);
    heard += turn;
    open = !turn.empty();
  }
  CHECK(heard.find("timed out") != std::string::npos);
}

ASYNC_TEST("a caller with another key is refused") {
  co_await refuses_then_serves(ctx, fresh_key(), fresh_key());
}

ASYNC_TEST("a caller with no key is refused") {
  co_await refuses_then_serves(ctx, fresh_key(), nullptr);
}

ASYNC_TEST("a caller with a key refuses a listener with none") {
  co_await refuses_then_serves(ctx, nullptr, fresh_key());
}

ASYNC_TEST("a listener checks the caller's key, even if the caller checks nothing") {
  co_await refuses_then_serves(ctx, fresh_key(), std::make_shared<credulous>());
}

ASYNC_TEST("a caller checks the listener's key, even if the listener checks nothing") {
  const ur::channel_options listening = keyed(std::make_shared<credulous>());
  const ur::channel_options calling = keyed(fresh_key());
  ur::listener listener = ur::listen(ctx, "127.0.0.1:0", listening);
  co_await test::fails(ur::connect(ctx, listener.addresses().front(), calling),
                       ur::errc::authentication_failed);
}

ASYNC_TEST("a recorded handshake is refused when it is replayed to either side") {
  ur::channel_options options = keyed(fresh_key());
  options.id = "the real one";
  ur::listener listener = ur::listen(ctx, "127.0.0.1:0", options);
  const std::string address = listener.addresses().front();
  ur::acceptor acceptor(ctx, "127.0.0.1:0");
  const auto both = co_await ur::when_all(
      overhear(ctx, acceptor, address), ur::attempt(ur::connect(ctx, acceptor.address(), options)));
  const overheard& heard = std::get<0>(both);
  REQUIRE(heard.listener[1].find("the real one") != std::string::npos);

  ur::socket replayer = co_await ur::socket::connect(ctx, address);
  std::string answer;
  for (const std::string& turn : heard.caller) {
    co_await replayer.send(turn);
    answer = co_await next_turn(replayer);
  }
  CHECK(answer.find("the keys differ") != std::string::npos);
  CHECK(answer.find("the real one") == std::string::npos);

  co_await ur::when_all(
      replay_to_a_caller(acceptor, heard),
      test::fails(ur::connect(ctx, acceptor.address(), options), ur::errc::authentication_failed));
}

ASYNC_TEST("a caller that keeps trying without the key is warned of once") {
  test::log_capture logged;
  const ur::channel_options listening = keyed(fresh_key());
  const ur::channel_options calling = keyed(nullptr);
  const ur::listener listener = ur::listen(ctx, "127.0.0.1:0", listening);
  for (int call = 0; call < 5; ++call) {
    co_await test::fails(ur::connect(ctx, listener.addresses().front(), calling),
                         ur::errc::authentication_failed);
  }
  CHECK(logged.count("refused 127.0.0.1:") == 1);
}

TEST_CASE("a refusal is warned of again for another host or cause, and after a minute") {
  test::log_capture logged;
  const ur::error wrong_key(ur::errc::authentication_failed, "wrong key");
  const ur::error too_new(ur::errc::version_mismatch, "too new");
  const ur::detail::socket_address first({1}, 1000);
  const ur::detail::socket_address second({2}, 1000);
  const ur::detail::time_point start = ur::detail::clock::now();
  ur::detail::refusal_log refusals;
  refusals.add(first, wrong_key, start);
  refusals.add(first.with_port(1001), wrong_key, start + 59s);
  CHECK(logged.count("refused") == 1);
  refusals.add(second, wrong_key, start + 59s);
  refusals.add(first, too_new, start + 59s);
  CHECK(logged.count("refused") == 3);
  refusals.add(first, wrong_key, start + 60s);
  CHECK(logged.count("refused") == 4);
}
