// Loading, the ends of a process, and io_uring.

#include <alloca.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdarg>
#include <functional>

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

/// Calls `execute` with the words of an `execl`, and leaves `rest` after their final null. It
/// allocates nothing, for the sake of `vfork`.
template <std::invocable<char* const*> Execute>
int with_words(const char* first, std::va_list& rest, Execute execute) {
  std::va_list counted;
  va_copy(counted, rest);
  std::size_t count = 1;
  for (const char* word = first; word != nullptr; word = va_arg(counted, const char*)) ++count;
  va_end(counted);
  auto* words = static_cast<char**>(alloca(count * sizeof(char*)));
  words[0] = const_cast<char*>(first);
  for (std::size_t index = 1; index < count; ++index) words[index] = va_arg(rest, char*);
  return execute(words);
}

}  // namespace

INTERPOSE(int, execve, const char* path, char* const* words, char* const* variables) {
  process::before_execve();
  return ORIGINAL(execve)(path, words, variables);
}

INTERPOSE(int, execvpe, const char* name, char* const* words, char* const* variables) {
  process::before_execve();
  return ORIGINAL(execvpe)(name, words, variables);
}

INTERPOSE(int, fexecve, int file, char* const* words, char* const* variables) {
  process::before_execve();
  return ORIGINAL(fexecve)(file, words, variables);
}

INTERPOSE(int, execveat, int folder, const char* path, char* const* words, char* const* variables,
          int flags) {
  process::before_execve();
  return ORIGINAL(execveat)(folder, path, words, variables, flags);
}

INTERPOSE(int, execv, const char* path, char* const* words) {
  return interposed_execve(path, words, environ);
}

INTERPOSE(int, execvp, const char* name, char* const* words) {
  return interposed_execvpe(name, words, environ);
}

INTERPOSE(int, execl, const char* path, const char* first, ...) {
  std::va_list rest;
  va_start(rest, first);
  const int result = with_words(first, rest, std::bind_front(interposed_execv, path));
  va_end(rest);
  return result;
}

INTERPOSE(int, execlp, const char* name, const char* first, ...) {
  std::va_list rest;
  va_start(rest, first);
  const int result = with_words(first, rest, std::bind_front(interposed_execvp, name));
  va_end(rest);
  return result;
}

INTERPOSE(int, execle, const char* path, const char* first, ...) {
  std::va_list rest;
  va_start(rest, first);
  const int result = with_words(first, rest, [&](char* const* words) {
    return interposed_execve(path, words, va_arg(rest, char* const*));
  });
  va_end(rest);
  return result;
}

INTERPOSE(void, _exit, int status) {
  process::before_quick_exit();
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
