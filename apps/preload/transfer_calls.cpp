// The calls that move bytes.

#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <climits>
#include <cstdio>

#include "call.hpp"

extern "C" [[noreturn]] void __chk_fail();

namespace preload {
namespace {

using buffers = std::span<const iovec>;

/// Calls `attempt` under the lock until it returns anything but EAGAIN, or `waits` gives up.
template <std::invocable<connection&> Attempt>
ssize_t repeat(call& current, int descriptor, socket_wait waits, int events,
               const buffer_cursor& cursor, Attempt attempt) {
  interest wanted{nullptr, events};
  std::shared_ptr<connection> socket;
  for (;;) {
    const ssize_t result = current.locked([&](runtime& shared) -> ssize_t {
      if (!socket) wanted.socket = socket = shared.find<connection>(descriptor);
      if (!socket || socket->current() == connection::state::released) return not_carried;
      if (socket->is_closed()) return -EBADF;
      const int error = attempt(*socket);
      shared.flush_soon(socket);
      return -error;
    });
    if (result != -EAGAIN) return result;
    if (const int error = waits.until(wanted, cursor.done() > 0); error != 0) return -error;
  }
}

/// Bytes that have moved are reported, whatever has gone wrong since.
template <std::invocable<connection&> Attempt>
ssize_t transfer(call& current, int descriptor, const socket_wait& waits, int events,
                 const buffer_cursor& cursor, Attempt attempt) {
  try {
    const ssize_t result = repeat(current, descriptor, waits, events, cursor, attempt);
    if (cursor.done() == 0) return result;
  } catch (const std::exception& failure) {
    if (cursor.done() == 0) throw;
    remark(failure.what());
  }
  return static_cast<ssize_t>(cursor.done());
}

ssize_t refuse_urgent_data() {
  remark_once("urgent data (MSG_OOB) cannot be carried");
  return -EOPNOTSUPP;
}

ssize_t send_on(call& current, int descriptor, buffers data, int flags) {
  if ((flags & MSG_OOB) != 0) return refuse_urgent_data();
  buffer_cursor cursor(data);
  const socket_wait waits(current, descriptor, SO_SNDTIMEO, (flags & MSG_DONTWAIT) == 0);
  const ssize_t result = transfer(current, descriptor, waits, POLLOUT, cursor,
                                  [&](connection& socket) { return socket.send(cursor); });
  // A large frame needs the peer's answers, and a program that only sends may never wait.
  if (cursor.done() > streams::small_frame) current.make_progress();
  if (result == -EPIPE && (flags & MSG_NOSIGNAL) == 0) check(::raise(SIGPIPE), "raise");
  return result;
}

ssize_t receive_on(call& current, int descriptor, buffers room, int flags) {
  if ((flags & MSG_OOB) != 0) return -EINVAL;
  if ((flags & MSG_ERRQUEUE) != 0) return -EAGAIN;
  buffer_cursor cursor(room);
  if (cursor.left() == 0) return 0;
  const bool wants_all = (flags & (MSG_WAITALL | MSG_PEEK)) == MSG_WAITALL;
  const socket_wait waits(current, descriptor, SO_RCVTIMEO, (flags & MSG_DONTWAIT) == 0);
  return transfer(current, descriptor, waits, POLLIN, cursor, [&](connection& socket) {
    const std::size_t before = cursor.done();
    const int error = socket.receive(cursor, flags);
    return wants_all && cursor.done() > before && cursor.left() > 0 ? EAGAIN : error;
  });
}

ssize_t receive_message(call& current, int descriptor, msghdr& message, int flags) {
  if (message.msg_iovlen > IOV_MAX) return -EMSGSIZE;
  const ssize_t result =
      receive_on(current, descriptor, {message.msg_iov, message.msg_iovlen}, flags);
  if (result >= 0) message.msg_namelen = message.msg_controllen = message.msg_flags = 0;
  return result;
}

ssize_t send_message(call& current, int descriptor, const msghdr& message, int flags) {
  if (message.msg_iovlen > IOV_MAX) return -EMSGSIZE;
  return send_on(current, descriptor, {message.msg_iov, message.msg_iovlen}, flags);
}

/// As `sendmmsg` and `recvmmsg` do: an error counts only if it is the first message's.
template <std::invocable<msghdr&, std::size_t> Transfer>
ssize_t for_each_message(std::span<mmsghdr> messages, Transfer transfer_one) {
  for (std::size_t index = 0; index < messages.size(); ++index) {
    const ssize_t result = transfer_one(messages[index].msg_hdr, index);
    if (result < 0) return index == 0 ? result : static_cast<ssize_t>(index);
    messages[index].msg_len = static_cast<unsigned>(result);
    const msghdr& done = messages[index].msg_hdr;
    const bool is_short =
        buffer_cursor({done.msg_iov, done.msg_iovlen}).left() > std::size_t(result);
    if (is_short) return static_cast<ssize_t>(index + 1);
  }
  return std::ssize(messages);
}

ssize_t send_file(call& current, int descriptor, int file, off64_t* offset, std::size_t count) {
  const off64_t start = offset != nullptr ? *offset : ::lseek64(file, 0, SEEK_CUR);
  if (start < 0) return -EINVAL;
  std::vector<std::byte> buffer(std::min(count, streams::frame_size));
  ssize_t total = 0;
  ssize_t result = 0;
  for (bool took_all = true; took_all && std::cmp_less(total, count); total += result) {
    const std::size_t wanted = std::min(buffer.size(), count - static_cast<std::size_t>(total));
    const ssize_t size = ::pread64(file, buffer.data(), wanted, start + total);
    const iovec piece{buffer.data(), static_cast<std::size_t>(size)};
    result = size < 0 ? -errno : size == 0 ? 0 : send_on(current, descriptor, {&piece, 1}, 0);
    if (result <= 0) break;
    took_all = result == size;
  }
  if (total == 0) return result;
  if (offset != nullptr) *offset += total;
  if (offset == nullptr && ::lseek64(file, start + total, SEEK_SET) < 0) return -errno;
  return total;
}

bool passes_carried_socket(const msghdr* message) {
  auto* readable_message = const_cast<msghdr*>(message);
  if (message == nullptr || marks::end() == 0) return false;
  for (cmsghdr* each = CMSG_FIRSTHDR(message); each != nullptr;
       each = CMSG_NXTHDR(readable_message, each)) {
    if (each->cmsg_level != SOL_SOCKET || each->cmsg_type != SCM_RIGHTS) continue;
    for (std::size_t at = 0; CMSG_LEN(at + sizeof(int)) <= each->cmsg_len; at += sizeof(int)) {
      int passed = -1;
      std::memcpy(&passed, CMSG_DATA(each) + at, sizeof passed);
      if (marks::of_socket(passed) != mark::none) return true;
    }
  }
  return false;
}

/// The same as `on_socket`, and a cancellation point.
template <class Body, class Original>
auto on_transfer(int descriptor, Body body, Original original) {
  if (marks::hint(descriptor) == mark::carried) ::pthread_testcancel();
  return on_socket(descriptor, body, original);
}

template <class Original>
ssize_t send_bytes(int descriptor, const void* data, std::size_t size, int flags,
                   Original original) {
  const iovec piece{const_cast<void*>(data), size};
  return on_transfer(
      descriptor, [&](call& current) { return send_on(current, descriptor, {&piece, 1}, flags); },
      original);
}

template <class Original>
ssize_t receive_bytes(int descriptor, void* buffer, std::size_t size, int flags,
                      Original original) {
  const iovec piece{buffer, size};
  return on_transfer(
      descriptor,
      [&](call& current) { return receive_on(current, descriptor, {&piece, 1}, flags); }, original);
}

}  // namespace

INTERPOSE(ssize_t, write, int descriptor, const void* data, size_t size) {
  return send_bytes(descriptor, data, size, 0,
                    [&] { return ORIGINAL(write)(descriptor, data, size); });
}

INTERPOSE(ssize_t, send, int descriptor, const void* data, size_t size, int flags) {
  return send_bytes(descriptor, data, size, flags,
                    [&] { return ORIGINAL(send)(descriptor, data, size, flags); });
}

INTERPOSE(ssize_t, sendto, int descriptor, const void* data, size_t size, int flags,
          const sockaddr* address, socklen_t address_size) {
  return send_bytes(descriptor, data, size, flags, [&] {
    return ORIGINAL(sendto)(descriptor, data, size, flags, address, address_size);
  });
}

INTERPOSE(ssize_t, writev, int descriptor, const iovec* data, int count) {
  const auto body = [&](call& current) -> ssize_t {
    if (count < 0 || count > IOV_MAX) return -EINVAL;
    const buffers pieces(data, static_cast<std::size_t>(count));
    return buffer_cursor(pieces).left() == 0 ? 0 : send_on(current, descriptor, pieces, 0);
  };
  return on_transfer(descriptor, body, [&] { return ORIGINAL(writev)(descriptor, data, count); });
}

INTERPOSE(ssize_t, sendmsg, int descriptor, const msghdr* message, int flags) {
  if (passes_carried_socket(message)) {
    remark_once("a carried socket cannot be passed to another process");
    return fail(EOPNOTSUPP);
  }
  return on_transfer(
      descriptor, [&](call& current) { return send_message(current, descriptor, *message, flags); },
      [&] { return ORIGINAL(sendmsg)(descriptor, message, flags); });
}

INTERPOSE(int, sendmmsg, int descriptor, mmsghdr* messages, unsigned count, int flags) {
  const auto body = [&](call& current) {
    return for_each_message({messages, count}, [&](const msghdr& message, std::size_t) {
      return send_message(current, descriptor, message, flags);
    });
  };
  return on_transfer(descriptor, body,
                     [&] { return ORIGINAL(sendmmsg)(descriptor, messages, count, flags); });
}

INTERPOSE(ssize_t, sendfile64, int descriptor, int file, off64_t* offset, size_t count) {
  return on_socket(
      descriptor,
      [&](call& current) { return send_file(current, descriptor, file, offset, count); },
      [&] { return ORIGINAL(sendfile64)(descriptor, file, offset, count); });
}

INTERPOSE(ssize_t, sendfile, int descriptor, int file, off64_t* offset, size_t count) {
  static_assert(sizeof(long) == sizeof(off64_t), "the two functions are one");
  return interposed_sendfile64(descriptor, file, offset, count);
}

INTERPOSE(ssize_t, splice, int from, off64_t* from_offset, int to, off64_t* to_offset, size_t count,
          unsigned flags) {
  if (marks::of_socket(from) == mark::none && marks::of_socket(to) == mark::none) {
    return ORIGINAL(splice)(from, from_offset, to, to_offset, count, flags);
  }
  remark_once("splice cannot be used on a carried connection");
  return fail(EINVAL);
}

INTERPOSE(ssize_t, read, int descriptor, void* buffer, size_t size) {
  return receive_bytes(descriptor, buffer, size, 0,
                       [&] { return ORIGINAL(read)(descriptor, buffer, size); });
}

INTERPOSE(ssize_t, recv, int descriptor, void* buffer, size_t size, int flags) {
  return receive_bytes(descriptor, buffer, size, flags,
                       [&] { return ORIGINAL(recv)(descriptor, buffer, size, flags); });
}

INTERPOSE(ssize_t, recvfrom, int descriptor, void* buffer, size_t size, int flags,
          sockaddr* address, socklen_t* address_size) {
  bool is_carried = true;
  const ssize_t result = receive_bytes(descriptor, buffer, size, flags, [&] {
    is_carried = false;
    return ORIGINAL(recvfrom)(descriptor, buffer, size, flags, address, address_size);
  });
  if (is_carried && result >= 0 && address != nullptr) *address_size = 0;
  return result;
}

INTERPOSE(ssize_t, readv, int descriptor, const iovec* room, int count) {
  const auto body = [&](call& current) -> ssize_t {
    if (count < 0 || count > IOV_MAX) return -EINVAL;
    return receive_on(current, descriptor, {room, static_cast<std::size_t>(count)}, 0);
  };
  return on_transfer(descriptor, body, [&] { return ORIGINAL(readv)(descriptor, room, count); });
}

INTERPOSE(ssize_t, recvmsg, int descriptor, msghdr* message, int flags) {
  return on_transfer(
      descriptor,
      [&](call& current) { return receive_message(current, descriptor, *message, flags); },
      [&] { return ORIGINAL(recvmsg)(descriptor, message, flags); });
}

INTERPOSE(int, recvmmsg, int descriptor, mmsghdr* messages, unsigned count, int flags,
          timespec* timeout) {
  const auto body = [&](call& current) {
    return for_each_message({messages, count}, [&](msghdr& message, std::size_t index) {
      const bool waits = index == 0 || (flags & MSG_WAITFORONE) == 0;
      return receive_message(current, descriptor, message, waits ? flags : flags | MSG_DONTWAIT);
    });
  };
  return on_transfer(descriptor, body, [&] {
    return ORIGINAL(recvmmsg)(descriptor, messages, count, flags, timeout);
  });
}

// What _FORTIFY_SOURCE turns the calls into.

INTERPOSE(ssize_t, __read_chk, int descriptor, void* buffer, size_t size, size_t capacity) {
  if (size > capacity) __chk_fail();
  return interposed_read(descriptor, buffer, size);
}

INTERPOSE(ssize_t, __recv_chk, int descriptor, void* buffer, size_t size, size_t capacity,
          int flags) {
  if (size > capacity) __chk_fail();
  return interposed_recv(descriptor, buffer, size, flags);
}

INTERPOSE(ssize_t, __recvfrom_chk, int descriptor, void* buffer, size_t size, size_t capacity,
          int flags, sockaddr* address, socklen_t* address_size) {
  if (size > capacity) __chk_fail();
  return interposed_recvfrom(descriptor, buffer, size, flags, address, address_size);
}

}  // namespace preload
