// Loads one rank's share of every file of a served model straight into memory, with no local copy.
//
//     usbrdma serve /srv/models --listen 127.0.0.1:7480 &
//     load_shard 127.0.0.1:7480 my-model 1 4        # the second of four shares
#include <algorithm>
#include <cstdio>
#include <exception>
#include <numeric>
#include <string>

#include <usbrdma/auth/shared_key.hpp>
#include <usbrdma/models/served_model.hpp>

namespace ur = usbrdma;

namespace {

ur::task<> load_shard(ur::context& ctx, std::string store, std::string name, std::uint64_t rank,
                      std::uint64_t ranks) {
  ur::channel_options options;
  options.authenticator = ur::auth::find_key();
  ur::models::served_model model = co_await ur::models::open(ctx, store, name, options);

  for (const ur::models::served_file& file : model.files()) {
    const std::uint64_t share = (file.size + ranks - 1) / ranks;
    const std::uint64_t offset = std::min(rank * share, file.size);
    ur::region<std::uint8_t> shard =
        ctx.allocate<std::uint8_t>(std::min(share, file.size - offset));
    co_await model.read(file.name, offset, shard);

    const auto sum = std::accumulate(shard.begin(), shard.end(), 0ULL);
    std::printf("%s: %zu bytes, which sum to %llu\n", file.name.c_str(), shard.size(), sum);
  }
  co_await model.close();
}

}  // namespace

int main(int argc, char** argv) {
  const int rank = argc == 5 ? std::atoi(argv[3]) : -1;
  const int ranks = argc == 5 ? std::atoi(argv[4]) : 0;
  if (rank < 0 || rank >= ranks) {
    std::fputs("usage: load_shard HOST:PORT NAME RANK RANKS\n", stderr);
    return 2;
  }
  try {
    ur::context ctx;
    ctx.run(load_shard(ctx, argv[1], argv[2], rank, ranks));
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "load_shard: %s\n", failure.what());
    return 1;
  }
}
