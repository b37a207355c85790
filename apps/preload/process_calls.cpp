// Loading, the ends of a process, and io_uring.

#include <sys/syscall.h>

#include <array>
#include <cstdarg>

#include "descriptors.hpp"

namespace preload {
namespace {

[[gnu::constructor]] void load() noexcept {
  const int saved = errno;
  try {
    process::on_load();
  } catch (const std::exception& failure) {
    remark(failure.what());
    ORIGINAL(_exit)(EXIT_FAILURE);
  }
  errno = saved;
}

/// Its requests would reach the kernel's sockets unseen. Many programs then use epoll.
int refuse_io_uring() noexcept {
  remark_once(
      "connections on io_uring cannot be carried, so the program is told that there is none");
  return -ENOSYS;
}

}  // namespace

INTERPOSE(void, _exit, int status) {
  process::deliver_and_close();
  ORIGINAL(_exit)(status);
}

INTERPOSE(void, _Exit, int status) { interposed__exit(status); }

INTERPOSE(int, io_uring_setup, unsigned, void*) { return refuse_io_uring(); }
INTERPOSE(int, io_uring_queue_init, unsigned, void*, unsigned) { return refuse_io_uring(); }
INTERPOSE(int, io_uring_queue_init_params, unsigned, void*, void*) { return refuse_io_uring(); }

/// libuv closes descriptors and starts io_uring in this way. Like the original, it takes six
/// arguments whether or not they were passed.
INTERPOSE(long, syscall, long number, long first, long second, long third, long fourth, long fifth,
          long sixth) {
  if (number == SYS_io_uring_setup) return fail(-refuse_io_uring());
  if (number == SYS_close) forget(static_cast<int>(first));
  return ORIGINAL(syscall)(number, first, second, third, fourth, fifth, sixth);
}

}  // namespace preload
