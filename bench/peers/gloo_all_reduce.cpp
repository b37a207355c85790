// usage: gloo_all_reduce RANK RANKS FOLDER BYTES SECONDS
//
// Calls Gloo as PyTorch does, over loopback. The ranks meet through files in FOLDER.

#include <gloo/allreduce.h>
#include <gloo/barrier.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>

#include <cstdio>
#include <exception>
#include <memory>

#include "../programs/all_reduce_trial.hpp"

int main(int count, char** arguments) try {
  if (count != 6)
    throw std::invalid_argument("usage: gloo_all_reduce RANK RANKS FOLDER BYTES SECONDS");
  auto device = gloo::transport::tcp::CreateDevice("127.0.0.1");
  gloo::rendezvous::FileStore store(arguments[3]);
  const auto world =
      std::make_shared<gloo::rendezvous::Context>(std::stoi(arguments[1]), std::stoi(arguments[2]));
  world->connectFullMesh(store, device);

  all_reduce_trial trial(world->rank, world->size, arguments[4], arguments[5]);
  gloo::AllreduceOptions options(world);
  options.setOutput(trial.data().data(), trial.data().size());
  void (*sum)(void*, const void*, const void*, std::size_t) = &gloo::sum<float>;
  options.setReduceFunction(sum);
  while (trial.next()) gloo::allreduce(options);
  gloo::BarrierOptions all(world);
  gloo::barrier(all);
} catch (const std::exception& failure) {
  static_cast<void>(std::fprintf(stderr, "gloo_all_reduce: %s\n", failure.what()));
  return 1;
}
