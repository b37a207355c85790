// Raw bytes into both halves of the handshake, and into the records that it carries. With a key,
// the input drives a relay between the two halves, which can drop, change, reflect and replay
// records.
#include <sys/socket.h>

#include <usbrdma/auth/shared_key.hpp>
#include <usbrdma/channel/detail/setup/handshake.hpp>
#include <usbrdma/core/when.hpp>
#include <usbrdma/io/context.hpp>
#include <usbrdma/lanes/tcp/transport.hpp>
#include <usbrdma/lanes/verbs/handshake.hpp>

#include "fuzz/input.hpp"

namespace usbrdma::inline USBRDMA_ABI::detail {
namespace {

context& shared_context() {
  static context ctx;
  return ctx;
}

/// One side of a handshake, on a socket pair whose far end the fuzzer holds.
class side {
 public:
  explicit side(std::shared_ptr<const authenticator> key) : side(socket_pair(), std::move(key)) {}

  void tell(const std::string& data) {
    told += data;
    ensure(::send(far_.get(), data.data(), data.size(), 0) >= 0, "send");
  }

  void hang_up() const { ensure(::shutdown(far_.get(), SHUT_WR) == 0, "shutdown"); }

  /// What this side has sent since the last call.
  std::string overhear() {
    std::array<char, 1024> data{};
    const ssize_t size = ::recv(far_.get(), data.data(), data.size(), 0);
    ensure(size > 0 || errno == EAGAIN, "recv");
    std::string heard(data.data(), std::max<ssize_t>(size, 0));
    if (introduction.empty()) introduction = heard;
    return heard;
  }

  handshake handshaker;
  std::string told;
  std::string introduction;

 private:
  side(std::array<int, 2> pair, std::shared_ptr<const authenticator> key)
      : handshaker(std::make_shared<pollable>(loop_of(shared_context()), descriptor(pair[0])),
                   std::move(key)),
        far_(pair[1]) {}

  static std::array<int, 2> socket_pair() {
    std::array<int, 2> pair{};
    ensure(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair.data()) == 0, "socketpair");
    return pair;
  }

  descriptor far_;
};

std::string text_of(const_bytes data) {
  return {reinterpret_cast<const char*>(data.data()), data.size()};
}

void check_text(const error& refusal) {
  ensure(printable(refusal.what()) == refusal.what(), "a peer cannot forge a line of the log");
}

/// Feeds a handshake without a key from a peer that has said `said` and no more.
void shake_hands(const std::string& said, bool connecting) {
  side one(nullptr);
  one.tell(said);
  one.hang_up();
  record_reader record = shared_context().run(connecting ? one.handshaker.send_request("")
                                                         : one.handshaker.receive_request());
  identity::read(record);
}

/// Two sides that hold one key, and between them a relay that does not. A side may accept only what
/// the other has sent in this very handshake.
class keyed_handshake {
 public:
  /// `earlier` are the records of another handshake with the same key. Returns whether both sides
  /// accepted.
  bool run(fuzz::input script, std::span<const std::string> earlier) {
    const auto [reply, request, none] =
        shared_context().run(when_all(attempt(connecting_.handshaker.send_request(request_)),
                                      attempt(accept()), relay(script, earlier)));
    check_outcome(request, request_, accepting_, connecting_);
    check_outcome(reply, reply_, connecting_, accepting_);
    ensure(!reply || request, "no reply is accepted before the request is");
    return request && reply;
  }

  /// What both sides have sent, in order.
  std::vector<std::string> records;

 private:
  static std::shared_ptr<const authenticator> key() {
    start_sodium();
    return std::make_shared<shared_key>(secret_key{1, 2, 3});
  }

  static void check_outcome(const result<record_reader>& got, const std::string& sent,
                            const side& receiver, const side& sender) {
    if (!got) return check_text(got.error());
    ensure(got.value().data() == sent, "a body is accepted only as the other side sent it");
    ensure(!sender.introduction.empty() && receiver.told.starts_with(sender.introduction),
           "a body is accepted only after the other side's own introduction");
  }

  task<record_reader> accept() {
    record_reader request = co_await accepting_.handshaker.receive_request();
    record_writer body;
    body.put(number_);
    reply_ = body.data();
    co_await accepting_.handshaker.reply(body);
    co_return request;
  }

  /// Each step of `script` names a side, a record to tell it, and whether to change a byte first.
  task<> relay(fuzz::input script, std::span<const std::string> earlier) {
    for (int step = 0; step < 8 && !script.empty(); ++step) {
      for (int pass = 0; pass < 8; ++pass) co_await sleep({});  // The sides answer meanwhile.
      for (side* each : {&connecting_, &accepting_}) {
        if (std::string heard = each->overhear(); !heard.empty()) records.push_back(heard);
      }
      side& target = script.below(2) == 0 ? connecting_ : accepting_;
      const std::size_t source = script.below(3);
      const std::span<const std::string> known = source == 0 ? records : earlier;
      std::string record = source == 2 || known.empty() ? text_of(script.take(script.byte()))
                                                        : known[script.below(known.size())];
      if (script.below(4) == 1 && !record.empty()) {
        char& changed = record[script.below(record.size())];
        changed = static_cast<char>(changed ^ script.byte());
      }
      target.tell(record);
    }
    connecting_.hang_up();
    accepting_.hang_up();
  }

  static inline std::uint64_t count_ = 0;
  std::uint64_t number_ = ++count_;  // Makes the bodies differ from those of other handshakes.
  std::string request_ = concat("request ", number_);
  std::string reply_;
  side connecting_{key()};
  side accepting_{key()};
};

void relay_keyed_handshake(fuzz::input script) {
  static const std::vector<std::string> earlier = [] {
    const std::array<std::uint8_t, 16> faithful{1, 0, 0, 0, 0, 0, 1, 0, 1, 0, 2, 0, 0, 0, 3, 0};
    keyed_handshake first;
    ensure(first.run({faithful.data(), faithful.size()}, {}),
           "a faithful relay lets both sides accept");
    return first.records;
  }();
  keyed_handshake().run(script, earlier);
}

/// Pairs endpoints with each other, as the connecting side does with its own and the peer's.
void pair_endpoints(const std::string& said) {
  record_reader list(said);
  const std::vector<endpoint> ends = decode_endpoints(list);
  port_pairing(ends, ends).find({});
  pair_interfaces(ends, ends, {});
  if (ends.size() >= 2) tcp_transport::ways_for({ends[0], ends[1]});
}

void read_hellos(const std::string& said) {
  record_reader record(said);
  const port_offer ours = port_offer::read(record);
  const verbs_hello hello = verbs_hello::read(record);
  hint_for(ours, hello.port);
  gids_text(hello.port);
}

void play(fuzz::input input) {
  const std::size_t choice = input.below(5);
  if (choice == 4) return relay_keyed_handshake(input);
  const std::string said = text_of(input.take(record_socket::max_record));
  try {
    if (choice < 2) shake_hands(said, choice == 1);
    if (choice == 2) pair_endpoints(said);
    if (choice == 3) read_hellos(said);
  } catch (const error& refusal) {
    // Any other exception would get past the handshake's callers.
    check_text(refusal);
  }
}

}  // namespace
}  // namespace usbrdma::inline USBRDMA_ABI::detail

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  usbrdma::detail::play({data, size});
  return 0;
}
