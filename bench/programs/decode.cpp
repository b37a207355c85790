// usage: decode WAY ARGUMENTS..., on every rank of a group
//
// The way is `awaited`; `unadapted`, on a loop that always sleeps after 50 microseconds;
// `triggered`; or `stalled`, which ends with a wait of 5 s and prints its share of a core. The
// arguments are those of decode_trial.hpp.

#include <atomic>
#include <cstdio>
#include <ctime>
#include <exception>
#include <string_view>
#include <thread>

#include <usbrdma/usbrdma.hpp>

#include "decode_trial.hpp"

namespace ur = usbrdma;

namespace {

ur::task<> await_each(ur::group& world, decode_trial& trial) {
  while (trial.next()) co_await world.all_reduce(trial.data(), ur::reduce::sum);
}

/// A GPU takes no core from the loop, and two ranks on two cores have none to spare. So the GPU's
/// stand-in shares the loop's thread, and lets it make a pass between two looks at the word.
ur::task<> play_gpu(ur::context& ctx, decode_trial& trial, ur::trigger& words) {
  while (trial.next()) {
    const std::uint64_t round = std::atomic_ref(words.requested).fetch_add(1) + 1;
    while (std::atomic_ref(words.completed).load() < round)
      co_await ctx.sleep(std::chrono::seconds(0));
  }
}

void wait_for_stalled_rank(ur::context& ctx, ur::group& world) {
  constexpr std::chrono::seconds stall{5};
  const std::clock_t before = std::clock();
  if (world.rank() != 0) std::this_thread::sleep_for(stall);
  ctx.run(world.barrier());
  std::printf("%g\n", static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC / stall.count());
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 2) throw std::invalid_argument("usage: decode WAY ARGUMENTS...");
  const std::string_view way = arguments[1];
  ur::context_options options;
  options.adaptive_spin = way != "unadapted";
  ur::context ctx(options);
  ur::group world = ctx.run(ur::join(ctx));
  decode_trial trial(world.rank(), world.size(), std::span(arguments, count).subspan(2));
  if (way == "triggered") {
    ur::trigger words;
    ctx.run(ur::when_any(world.all_reduce_on_trigger(trial.data(), ur::reduce::sum, words),
                         play_gpu(ctx, trial, words)));
  } else {
    ctx.run(await_each(world, trial));
  }
  if (way == "stalled") wait_for_stalled_rank(ctx, world);
  ctx.run(world.close());
} catch (const std::exception& failure) {
  static_cast<void>(std::fprintf(stderr, "decode: %s\n", failure.what()));
  return 1;
}
