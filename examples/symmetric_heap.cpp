// Each rank draws a ticket from a counter on the next rank, and posts it a block with a signal.
//
//   usbrdma run -n 3 -- symmetric_heap

#include <cstdint>
#include <cstdio>
#include <vector>

#include <usbrdma/usbrdma.hpp>

namespace ur = usbrdma;

namespace {

ur::task<> pass_a_block(ur::heap& heap) {
  ur::symmetric<float> inbox = co_await heap.allocate<float>(4096);
  ur::symmetric<std::uint64_t> words = co_await heap.allocate<std::uint64_t>(2);
  const ur::symmetric<std::uint64_t> arrived = words.at(0);
  const ur::symmetric<std::uint64_t> tickets = words.at(1);
  const int next = (heap.rank() + 1) % heap.size();

  const std::uint64_t ticket = co_await heap.fetch_add(tickets, 1, next);
  const std::vector<float> block(inbox.size(), static_cast<float>(heap.rank()));
  co_await heap.put_signal(inbox, block, arrived, 1, ur::signal_op::add, next);

  co_await heap.wait_until(arrived, ur::compare::greater_equal, 1);
  std::printf("rank %d drew ticket %d, and has a block from rank %g\n", heap.rank(),
              static_cast<int>(ticket), inbox[4095]);
}

ur::task<> run(ur::context& ctx) {
  ur::group world = co_await ur::join(ctx);
  co_await ur::with_heap(world, pass_a_block);
  co_await world.close();
}

}  // namespace

int main() try {
  ur::context ctx;
  ctx.run(run(ctx));
} catch (const std::exception& failure) {
  std::fprintf(stderr, "symmetric_heap: %s\n", failure.what());
  return 1;
}
