// A head and a worker, as docs/tutorial.md builds them up. Run `tutorial worker HOST:PORT` and
// `tutorial head HOST:PORT`, or `tutorial` alone for both in one process.

#include <algorithm>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <vector>

#include <usbrdma/usbrdma.hpp>
namespace ur = usbrdma;
using namespace std::chrono_literals;

constexpr ur::tag layer{1};
constexpr ur::tag prompt{2};
constexpr ur::tag answer{3};
constexpr std::size_t layer_size = 1 << 22;

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what);
}

ur::task<> work_for(ur::context& ctx, ur::channel& head) {
  ur::region<float> weights = ctx.allocate<float>(layer_size);
  const std::size_t count = co_await head.recv(weights, layer);
  require(count == layer_size, "a layer is short");

  const std::size_t length = co_await head.probe<char>(prompt);
  std::string text(length, ' ');
  co_await head.recv(text, prompt);
  co_await head.send_value(weights[text.size()], answer, ur::priority::urgent);

  ur::grant<float> grant = head.expose(weights, ur::access::read);
  co_await head.send_value(grant.remote());
  const auto next = co_await ur::attempt(head.recv_value<int>());
  if (next.code() != ur::errc::closed) next.value();
}

ur::task<> worker(ur::context& ctx, ur::listener listener) {
  ur::channel head = co_await listener.accept();
  co_await work_for(ctx, head);
  co_await head.close();
}

ur::task<> head(ur::context& ctx, std::string address) {
  ur::channel_options options;
  options.id = "head";
  options.peer_timeout = 5s;
  ur::channel peer = co_await ur::connect(ctx, address, options);

  ur::region<float> weights = ctx.allocate<float>(layer_size);
  std::ranges::fill(weights, 0.5F);
  const std::string text = "Why is the sky blue?";
  co_await ur::when_all(peer.send(weights, layer, ur::priority::bulk), peer.send(text, prompt));

  const float logit = co_await ur::with_timeout(peer.recv_value<float>(answer), 1min);
  require(logit == 0.5F, "the answer is wrong");

  const auto far = co_await peer.recv_value<ur::remote<float>>();
  std::vector<float> sample(16);
  co_await peer.read(sample, far.slice(1000, 16));
  require(sample.back() == 0.5F, "the sample is wrong");

  const ur::result<> written = co_await ur::attempt(peer.write(sample, far));
  require(written.code() == ur::errc::access_denied, "a read-only grant took a write");
  std::printf("%s\n", written.error().what());

  for (const ur::lane_info& lane : peer.lanes()) {
    std::printf("%s: %.1f Gb/s\n", lane.name.c_str(), lane.rate * 8e-9);
  }
  co_await peer.close();
}

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  ur::context ctx;
  if (words.empty()) {
    ur::listener listener = ur::listen(ctx, "127.0.0.1:0");
    const std::string address = listener.addresses().front();
    ctx.run(ur::when_all(worker(ctx, std::move(listener)), head(ctx, address)));
  } else if (words.size() == 2 && words[0] == "worker") {
    ctx.run(worker(ctx, ur::listen(ctx, words[1])));
  } else {
    require(words.size() == 2 && words[0] == "head", "usage: tutorial [worker|head HOST:PORT]");
    ctx.run(head(ctx, words[1]));
  }
} catch (const std::exception& failure) {
  static_cast<void>(std::fprintf(stderr, "%s\n", failure.what()));
  return 1;
}
