#include <usbrdma/memory/dma_buf.hpp>

#include <poll.h>

#include <numeric>
#include <vector>

#include "support/process.hpp"
#include "udmabuf.hpp"

namespace {

constexpr std::uint64_t start_reading = DMA_BUF_SYNC_START | DMA_BUF_SYNC_READ;
constexpr std::uint64_t end_reading = DMA_BUF_SYNC_END | DMA_BUF_SYNC_READ;
constexpr std::uint64_t start_writing = DMA_BUF_SYNC_START | DMA_BUF_SYNC_RW;
constexpr std::uint64_t end_writing = DMA_BUF_SYNC_END | DMA_BUF_SYNC_RW;

std::vector<std::uint64_t> sync_calls;

}  // namespace

// x86 is coherent, so a missing sync call corrupts nothing here. The linker sends this program's
// ioctl calls through this function, which notes those that the kernel accepted.
extern "C" int __wrap_ioctl(int descriptor, unsigned long request, void* argument) {
  const auto result = static_cast<int>(::syscall(SYS_ioctl, descriptor, request, argument));
  if (request == DMA_BUF_IOCTL_SYNC && result == 0) {
    sync_calls.push_back(static_cast<const dma_buf_sync*>(argument)->flags);
  }
  return result;
}

TEST_CASE("a descriptor that is no dma-buf is refused, and stays open") {
  ur::context ctx;
  const ur::detail::descriptor file(::memfd_create("ordinary", 0));
  REQUIRE(::ftruncate(file.get(), 4096) == 0);
  for (const int descriptor : {-1, 1 << 20, file.get()}) {
    test::throws([&] { return ctx.import_dma_buf<float>(descriptor); }, ur::errc::invalid_argument,
                 "descriptor " + std::to_string(descriptor) + " is not a dma-buf");
  }
  CHECK(::fcntl(file.get(), F_GETFD) >= 0);
}

TEST_SUITE("guest") {
  TEST_CASE("a dma-buf region is the device's own memory, and outlives the descriptor") {
    ur::context ctx;
    const std::ptrdiff_t descriptors = test::open_descriptors();
    {
      shm_test::exported_buffer gpu(64 << 10);
      auto memory = ctx.import_dma_buf<std::uint32_t>(gpu.handle.get());
      gpu.handle = {};
      REQUIRE(memory.size() == 16 << 10);
      gpu.device_view()[10'000] = 5;
      memory[3] = 7;
      CHECK(memory[10'000] == 5);
      CHECK(gpu.device_view()[3] == 7);
    }
    CHECK(test::open_descriptors() == descriptors);
  }

  TEST_CASE("sync_for_cpu brackets access to a dma-buf, and to nothing else") {
    ur::context ctx;
    const shm_test::exported_buffer gpu(4096);
    auto memory = ctx.import_dma_buf<float>(gpu.handle.get());
    auto ordinary = ctx.allocate<float>(16);
    sync_calls.clear();
    {
      const ur::cpu_access nothing = ctx.sync_for_cpu(ordinary);
      const ur::cpu_access writing = ctx.sync_for_cpu(memory.slice(10, 20));
      const ur::cpu_access reading = ctx.sync_for_cpu(std::as_const(memory));
    }
    CHECK(sync_calls == std::vector{start_writing, start_reading, end_reading, end_writing});
  }
}
