// usage: all_reduce BYTES SECONDS, on every rank of a group

#include <cstdio>
#include <exception>

#include <usbrdma/usbrdma.hpp>

#include "all_reduce_trial.hpp"

namespace ur = usbrdma;

namespace {

ur::task<> run(ur::context& ctx, const char* bytes, const char* seconds) {
  ur::group world = co_await ur::join(ctx);
  all_reduce_trial trial(world.rank(), world.size(), bytes, seconds);
  while (trial.next()) co_await world.all_reduce(trial.data(), ur::reduce::sum);
  co_await world.close();
}

}  // namespace

int main(int count, char** arguments) try {
  if (count != 3) throw std::invalid_argument("usage: all_reduce BYTES SECONDS");
  ur::context ctx;
  ctx.run(run(ctx, arguments[1], arguments[2]));
} catch (const std::exception& failure) {
  static_cast<void>(std::fprintf(stderr, "all_reduce: %s\n", failure.what()));
  return 1;
}
