// The calls that close and copy descriptors, or make streams of them.

#include <fcntl.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdint>
#include <cstdio>

#include "descriptors.hpp"

namespace preload {
namespace {

template <std::invocable Original>
int replace(int original, int target, Original copy) {
  const bool will_close = original != target && marks::hint(target) != mark::none &&
                          ORIGINAL(fcntl)(original, F_GETFD) >= 0;
  if (will_close) forget(target);
  return original == target ? copy() : note_copy(original, copy());
}

int control(int descriptor, int command, std::va_list arguments) {
  const int result = ORIGINAL(fcntl)(descriptor, command, va_arg(arguments, void*));
  const bool copies = command == F_DUPFD || command == F_DUPFD_CLOEXEC;
  return copies ? note_copy(descriptor, result) : result;
}

int descriptor_in(void* cookie) noexcept {
  return static_cast<int>(reinterpret_cast<std::intptr_t>(cookie));
}

ssize_t write_stream(void* cookie, const char* data, std::size_t size) {
  std::size_t done = 0;
  while (done < size) {
    const ssize_t count = ::write(descriptor_in(cookie), data + done, size - done);
    if (count < 0) break;
    done += static_cast<std::size_t>(count);
  }
  return static_cast<ssize_t>(done);
}

}  // namespace

INTERPOSE(int, close, int descriptor) {
  forget(descriptor);
  return ORIGINAL(close)(descriptor);
}

INTERPOSE(int, close_range, unsigned first, unsigned last, int flags) {
  for (unsigned each = first; flags == 0 && each <= last && std::cmp_less(each, marks::end());
       ++each) {
    forget(static_cast<int>(each));
  }
  return ORIGINAL(close_range)(first, last, flags);
}

INTERPOSE(int, dup, int descriptor) { return note_copy(descriptor, ORIGINAL(dup)(descriptor)); }

INTERPOSE(int, dup2, int descriptor, int target) {
  return replace(descriptor, target, [&] { return ORIGINAL(dup2)(descriptor, target); });
}

INTERPOSE(int, dup3, int descriptor, int target, int flags) {
  return replace(descriptor, target, [&] { return ORIGINAL(dup3)(descriptor, target, flags); });
}

INTERPOSE(int, fcntl, int descriptor, int command, ...) {
  std::va_list arguments;
  va_start(arguments, command);
  const int result = control(descriptor, command, arguments);
  va_end(arguments);
  return result;
}

INTERPOSE(int, fcntl64, int descriptor, int command, ...) {
  std::va_list arguments;
  va_start(arguments, command);
  const int result = control(descriptor, command, arguments);
  va_end(arguments);
  return result;
}

/// An ordinary stream would read and write inside the C library, where nothing can be interposed.
INTERPOSE(FILE*, fdopen, int descriptor, const char* mode) {
  if (marks::of_socket(descriptor) == mark::none) return ORIGINAL(fdopen)(descriptor, mode);
  const cookie_io_functions_t functions{
      .read = [](void* cookie, char* buffer,
                 std::size_t size) { return ::read(descriptor_in(cookie), buffer, size); },
      .write = write_stream,
      .seek = [](void*, off64_t*, int) { return fail(ESPIPE); },
      .close = [](void* cookie) { return ::close(descriptor_in(cookie)); }};
  FILE* stream = ::fopencookie(reinterpret_cast<void*>(std::intptr_t{descriptor}), mode, functions);
  if (stream == nullptr) return nullptr;
  stream->_fileno = descriptor;  // For `fileno`.
  process::note_stream();
  return stream;
}

}  // namespace preload
