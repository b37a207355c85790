// A user's program, built by each of the ways in: one message over two loopback lanes.

#include <cstdio>
#include <numeric>
#include <string>
#include <vector>

#include <usbrdma/usbrdma.hpp>

namespace ur = usbrdma;

ur::task<bool> receive(ur::listener& listener, const std::vector<int>& expected) {
  ur::channel peer = co_await listener.accept();
  std::vector<int> numbers(expected.size());
  co_await peer.recv(numbers);
  co_await peer.close();
  co_return numbers == expected;
}

ur::task<std::size_t> send(ur::context& ctx, std::vector<std::string> addresses,
                           const ur::channel_options& options, const std::vector<int>& numbers) {
  ur::channel peer = co_await ur::connect(ctx, addresses, options);
  const std::size_t lanes = peer.lanes().size();
  co_await peer.send(numbers);
  co_await peer.close();
  co_return lanes;
}

int main() {
  std::vector<int> numbers(1 << 20);
  std::iota(numbers.begin(), numbers.end(), 0);
  ur::channel_options options;
  options.lanes = "tcp";

  ur::context ctx;
  ur::listener listener = ur::listen(ctx, "127.0.0.1:0,127.0.0.2:0", options);
  const auto [intact, lanes] = ctx.run(
      ur::when_all(receive(listener, numbers), send(ctx, listener.addresses(), options, numbers)));
  std::printf("%s over %zu lanes\n", intact ? "intact" : "DAMAGED", lanes);
  return intact && lanes == 2 ? 0 : 1;
}
