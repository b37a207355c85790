// A plain context inside an Asio program: one thread, one loop, and no polling.

#include <chrono>
#include <cstdio>
#include <utility>

#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/steady_timer.hpp>
#include <usbrdma/usbrdma.hpp>

namespace ur = usbrdma;
using namespace std::chrono_literals;

/// Has `outer` run `ctx`, for as long as this lives.
class asio_driver {
 public:
  asio_driver(asio::io_context& outer, ur::context& ctx)
      : ctx_(ctx), readable_(outer, ctx.native_handle()), due_(outer) {
    turn();
  }

  ~asio_driver() { readable_.release(); }  // The descriptor is the context's.

 private:
  void turn() {
    ctx_.poll();
    const auto again = [this](std::error_code failure) {
      if (failure == asio::error::operation_aborted) return;
      if (failure) throw std::system_error(failure);
      turn();
    };
    due_.expires_at(ctx_.prepare_wait());
    due_.async_wait(again);
    readable_.cancel();
    readable_.async_wait(asio::posix::descriptor_base::wait_read, again);
  }

  ur::context& ctx_;
  asio::posix::stream_descriptor readable_;
  asio::steady_timer due_;
};

/// Sends a number to itself over a channel, once Asio has supplied it.
ur::task<int> round_trip(ur::context& ctx, ur::oneshot<int> from_asio) {
  ur::listener listener = ur::listen(ctx, "127.0.0.1:0");
  const std::string address = listener.addresses().front();
  auto ends = co_await ur::when_all(ur::connect(ctx, address), listener.accept());
  const int number = co_await from_asio.wait();
  co_await std::get<0>(ends).send_value(number);
  co_return co_await std::get<1>(ends).recv_value<int>();
}

int main() {
  ur::context ctx;
  asio::io_context outer;
  const asio_driver driver(outer, ctx);

  ur::oneshot<int> number;
  asio::steady_timer delay(outer, 50ms);
  delay.async_wait([setter = number.make_setter()](std::error_code) { setter.set_value(42); });

  ur::task_handle<int> trip = ctx.start(round_trip(ctx, std::move(number)));
  trip.on_done([&] { outer.stop(); });
  const std::size_t handlers = outer.run();
  const int arrived = trip.get();
  std::printf("%d arrived, after %zu of Asio's handlers\n", arrived, handlers);
  return arrived == 42 ? 0 : 1;
}
