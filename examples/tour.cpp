// Messages, a grant, a write and a read. Run `tour serve` on one machine, and `tour call` on
// another that knows the first as box-b.

#include <cstdio>
#include <string_view>
#include <vector>

#include <usbrdma/usbrdma.hpp>
namespace ur = usbrdma;
using namespace std::chrono_literals;

ur::task<> serve(ur::context& ctx) {
  ur::listener listener = ur::listen(ctx, "0.0.0.0:7471");
  ur::channel peer = co_await listener.accept();

  ur::region<float> cache = ctx.allocate<float>(1 << 20);  // owns; a contiguous range
  ur::grant<float> grant = peer.expose(cache, ur::access::read_write);
  co_await peer.send_value(grant.remote());  // ur::remote<float>

  std::vector<float> activations(4096);                             // plain memory works too
  std::size_t count = co_await peer.recv(activations, ur::tag{7});  // elements received
  co_await grant.revoke();  // the peer can no longer touch it
  co_await peer.close();
  std::printf("received %zu activations\n", count);
}

ur::task<> call(ur::context& ctx) {
  ur::channel peer = co_await ur::connect(ctx, "box-b:7471");  // finds every lane itself
  ur::remote<float> cache = co_await peer.recv_value<ur::remote<float>>();

  ur::region<float> local = ctx.allocate<float>(1024);
  co_await peer.write(local, cache.slice(0, 1024));  // slice(offset, count), in elements
  co_await peer.read(local, cache.slice(1024, 1024));
  co_await ur::with_timeout(peer.send(local.slice(0, 16), ur::tag{7}), 2s);
  co_await peer.close();
}

int main(int argc, char** argv) try {
  const std::string_view role = argc == 2 ? argv[1] : "";
  if (role != "serve" && role != "call") throw std::invalid_argument("usage: tour serve|call");
  ur::context ctx;                                    // one event loop, owned by one thread
  ctx.run(role == "serve" ? serve(ctx) : call(ctx));  // returns the task's value or rethrows
} catch (const std::exception& failure) {
  static_cast<void>(std::fprintf(stderr, "%s\n", failure.what()));
  return 1;
}
