// Puts a context and its memory beside a device, and fills a buffer that a GPU's driver exported.
//
// usage: placement DEVICE [DMA_BUF_DESCRIPTOR]

#include <algorithm>
#include <cstdio>
#include <string>

#include <usbrdma/usbrdma.hpp>

namespace ur = usbrdma;

void clear_gpu_buffer(ur::context& ctx, int descriptor) {
  ur::region<float> activations = ctx.import_dma_buf<float>(descriptor);
  {
    const ur::cpu_access access = ctx.sync_for_cpu(activations);
    std::ranges::fill(activations, 0.0F);
  }
  std::printf("cleared %zu floats of GPU memory\n", activations.size());
}

int main(int argc, char** argv) try {
  if (argc != 2 && argc != 3) {
    std::fputs("usage: placement DEVICE [DMA_BUF_DESCRIPTOR]\n", stderr);
    return 2;
  }
  const char* device = argv[1];

  ur::context_options options;
  options.node = ur::numa_node_of(device);  // Unset if no node is nearer than another.
  ur::context ctx(options);
  const ur::region<float> cache = ctx.allocate<float>(1 << 20);

  if (options.node) {
    std::printf("%zu floats lie on node %d\n", cache.size(), static_cast<int>(*options.node));
  } else {
    std::printf("no node is nearer to %s than another\n", device);
  }
  if (argc == 3) clear_gpu_buffer(ctx, std::stoi(argv[2]));
} catch (const std::exception& failure) {
  std::fprintf(stderr, "placement: %s\n", failure.what());
  return 1;
}
