// Plays ping-pong over a raw queue pair with rdma-core's own example program.
//
//   box-b$ ibv_rc_pingpong -d rxe0 -g 1
//   box-a$ rc_pingpong box-b:18515 [DEVICE]

#include <array>
#include <chrono>
#include <cstdio>
#include <stdexcept>
#include <string>

#include <usbrdma/usbrdma.hpp>

namespace ur = usbrdma;
using namespace std::chrono_literals;

namespace {

// The defaults of ibv_rc_pingpong, which does not tell them to its peer.
constexpr int rounds = 1000;
constexpr std::size_t message_size = 4096;
constexpr std::uint16_t mtu = 1024;

// "LID:QPN:PSN:GID" in hexadecimal, and a zero.
using greeting = std::array<char, 4 + 1 + 6 + 1 + 6 + 1 + 32 + 1>;

greeting encode(const ur::verbs::endpoint& self) {
  greeting text{};
  int length = std::snprintf(text.data(), text.size(), "%04x:%06x:%06x:", self.lid,
                             self.queue_pair_number & 0xffffff, self.psn & 0xffffff);
  for (const std::uint8_t part : self.gid)
    length += std::snprintf(&text.at(length), 3, "%02x", part);
  return text;
}

ur::verbs::endpoint decode(const greeting& text) {
  const auto number = [&](std::size_t at, std::size_t digits) {
    const std::string field(&text.at(at), digits);
    if (field.find_first_not_of("0123456789abcdef") != std::string::npos) {
      throw std::runtime_error("the server is not ibv_rc_pingpong");
    }
    return static_cast<std::uint32_t>(std::stoul(field, nullptr, 16));
  };
  ur::verbs::endpoint peer;
  peer.lid = static_cast<std::uint16_t>(number(0, 4));
  peer.queue_pair_number = number(5, 6);
  peer.psn = number(12, 6);
  for (std::size_t i = 0; i < peer.gid.size(); ++i) {
    peer.gid.at(i) = static_cast<std::uint8_t>(number(19 + (2 * i), 2));
  }
  peer.mtu = mtu;
  return peer;
}

ur::task<ur::verbs::endpoint> introduce(ur::context& ctx, std::string server,
                                        ur::verbs::endpoint self) {
  ur::socket talk = co_await ur::socket::connect(ctx, server);
  greeting text = encode(self);
  co_await talk.send(text);
  co_await talk.recv(text);
  const std::array<char, 5> done{"done"};
  co_await talk.send(done);
  co_return decode(text);
}

ur::task<> play(ur::context& ctx, ur::verbs::device& device, std::string server) {
  ur::verbs::queue_pair pair(device);
  const ur::verbs::endpoint peer =
      co_await ur::with_timeout(introduce(ctx, server, pair.local()), 10s);
  co_await pair.connect(peer);

  ur::region<std::byte> ping = ctx.allocate<std::byte>(message_size);
  ur::region<std::byte> pong = ctx.allocate<std::byte>(message_size);
  std::size_t received = 0;
  const auto start = std::chrono::steady_clock::now();
  for (int round = 0; round < rounds; ++round) {
    // The receive comes first, so that it is posted before the answer can arrive.
    const auto done =
        co_await ur::with_timeout(ur::when_all(pair.recv(pong), pair.send(ping)), 10s);
    received += std::get<0>(done);
  }
  const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
  std::printf("%d round trips of %.1f us, %zu bytes received\n", rounds, time.count() / rounds,
              received);
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 2 && count != 3) {
    std::fputs("usage: rc_pingpong HOST:PORT [DEVICE]\n", stderr);
    return 2;
  }
  try {
    ur::context ctx;
    ur::verbs::device device =
        count == 3 ? ur::verbs::device(ctx, arguments[2]) : ur::verbs::device(ctx);
    ctx.run(play(ctx, device, arguments[1]));
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "rc_pingpong: %s\n", failure.what());
    return 1;
  }
}
