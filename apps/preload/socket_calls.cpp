// The calls that open connections, end them, and ask about them.

#include <linux/sockios.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <cstdarg>

#include "call.hpp"

namespace preload {
namespace {

/// `code` is the caller's return address: the channels' own sockets are never carried.
bool is_listed(int descriptor, const std::optional<endpoint>& address, const void* code) {
  return address && settings::get().ports.contains(static_cast<std::uint16_t>(address->port)) &&
         option_of(descriptor, SOL_SOCKET, SO_TYPE) == SOCK_STREAM && !is_own_code(code);
}

/// A listener on a listed port that was shared or copied before it listened. Its callers would get
/// round the key.
bool is_stray_listener(int descriptor, const void* code) {
  return marks::of_socket(descriptor) == mark::none &&
         is_listed(descriptor, endpoint::of(descriptor, ORIGINAL(getsockname)), code) &&
         option_of(descriptor, SOL_SOCKET, SO_ACCEPTCONN) == 1;
}

/// What `connect` returns now, as a negated error number.
ssize_t outcome_of_connect(runtime& shared, connection& socket) {
  using state = connection::state;
  if (socket.is_closed()) return -EBADF;
  if (socket.current() == state::released) return not_carried;
  if (socket.current() == state::connecting) return -EAGAIN;
  if (socket.was_accepted()) return std::exchange(socket.was_reported, true) ? -EISCONN : 0;
  const int error = socket.take_error();
  shared.release(socket);  // The program may try again with the same socket.
  return error != 0 ? -error : -ECONNABORTED;
}

ssize_t connect_to(call& current, int descriptor, const std::optional<endpoint>& target) {
  bool is_first = false;
  socket_wait waits(current, descriptor, SO_SNDTIMEO);
  const std::shared_ptr<connection> socket = current.locked([&](runtime& shared) {
    waits.may_block();  // Without the lock, a change to plain TCP could be altering the flags.
    is_first = marks::of_socket(descriptor) == mark::none;
    return is_first ? shared.connect(descriptor, *target) : shared.find<connection>(descriptor);
  });
  if (!socket) return not_carried;
  // Like TCP's, a first call that does not block leaves even a quick outcome for later.
  if (is_first && !waits.may_block()) return -EINPROGRESS;
  for (;;) {
    const ssize_t result =
        current.locked([&](runtime& shared) { return outcome_of_connect(shared, *socket); });
    if (result != -EAGAIN) return result;
    const int error = waits.until({socket, POLLOUT});
    if (error == EAGAIN) return is_first ? -EINPROGRESS : -EALREADY;
    if (error != 0) return -error;
  }
}

ssize_t listen_on(call& current, int descriptor, const endpoint& local, int backlog) {
  return current.locked([&](runtime& shared) -> ssize_t {
    if (!local.is_loopback() && !shared.net().options.authenticator && !settings::get().no_key) {
      remark("refusing to listen on " + local.text() +
             " without a key: anyone on the network could connect. Make one with `usbrdma keygen` "
             "and copy it to every machine, or pass --no-key.");
      return -EACCES;
    }
    const auto socket = std::make_shared<listening_socket>(shared.net(), local);
    shared.add(descriptor, socket);
    try {
      socket->start(descriptor, backlog);
    } catch (...) {
      shared.remove(descriptor, /*reset=*/false);
      throw;
    }
    shared.epolls().adopt(descriptor, socket);
    return 0;
  });
}

/// Gives the program a descriptor for `caller`, and says where that is.
std::pair<int, endpoint> admit(runtime& shared, int listener, listening_socket::caller& caller,
                               int flags) {
  if (auto* plain = std::get_if<listening_socket::plain_caller>(&caller)) {
    const int number = plain->socket.get();
    if ((flags & SOCK_NONBLOCK) != 0) placeholder::set_flags(number, O_NONBLOCK);
    if ((flags & SOCK_CLOEXEC) == 0) check(ORIGINAL(fcntl)(number, F_SETFD, 0), "fcntl");
    return {plain->socket.release(), plain->remote};
  }
  const auto& accepted = std::get<std::shared_ptr<connection>>(caller);
  accepted->accept(placeholder::family_of(listener));
  own_descriptor made(::socket(accepted->family, SOCK_STREAM | flags, 0), "accept");
  placeholder::inherit_options(listener, made.get());
  placeholder::set_label(made.get(), true);
  const int number = made.release();
  shared.add(number, accepted);
  return {number, accepted->remote};
}

ssize_t accept_on(call& current, int descriptor, sockaddr* address, socklen_t* size, int flags) {
  if ((flags & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) != 0) return -EINVAL;
  const auto socket =
      current.locked([&](runtime& shared) { return shared.find<listening_socket>(descriptor); });
  if (!socket) return not_carried;
  socket_wait waits(current, descriptor, SO_RCVTIMEO);
  for (;;) {
    const ssize_t result = current.locked([&](runtime& shared) -> ssize_t {
      if (socket->is_closed()) return -EINVAL;
      if (socket->next() == nullptr) return -EAGAIN;
      const auto [number, remote] = admit(shared, descriptor, *socket->next(), flags);
      socket->pop();
      if (address != nullptr) remote.copy_to(placeholder::family_of(descriptor), address, *size);
      return number;
    });
    if (result != -EAGAIN) return result;
    if (const int error = waits.until({socket, POLLIN}); error != 0) return -error;
  }
}

/// Answers with `query`, under the lock, if `descriptor` is a connection that this process carries.
template <std::invocable<connection&> Query, std::invocable Original>
int ask(int descriptor, Query query, Original original) {
  if (marks::of_socket(descriptor) != mark::carried) return original();
  const auto body = [&](call& current) {
    return current.locked([&](runtime& shared) -> ssize_t {
      const std::shared_ptr<connection> socket = shared.find<connection>(descriptor);
      return socket ? query(*socket) : not_carried;
    });
  };
  return make_call(body, original);
}

}  // namespace

INTERPOSE(int, connect, int descriptor, const sockaddr* address, socklen_t size) {
  const std::optional<endpoint> target = endpoint::from(address, size);
  const auto body = [&](call& current) { return connect_to(current, descriptor, target); };
  // After a change to plain TCP this waits for the attempt that is under way.
  const auto original = [&] { return ORIGINAL(connect)(descriptor, address, size); };
  if (marks::of_socket(descriptor) != mark::none) return on_socket(descriptor, body, original);
  const bool carries = is_listed(descriptor, target, __builtin_return_address(0)) &&
                       placeholder::is_unused_tcp(descriptor) &&
                       placeholder::family_of(descriptor) == address->sa_family;
  return carries ? make_call(body, original) : original();
}

INTERPOSE(int, listen, int descriptor, int backlog) {
  const auto original = [&] { return ORIGINAL(listen)(descriptor, backlog); };
  if (marks::of_socket(descriptor) != mark::none) {
    return ask(descriptor, [](connection&) { return -EINVAL; }, original);
  }
  std::optional<endpoint> local = endpoint::of(descriptor, ORIGINAL(getsockname));
  if (local && local->port == 0 && placeholder::is_unused_tcp(descriptor)) {
    // The port that the kernel picks may be a listed one.
    const endpoint::socket_address any_port = local->for_family(placeholder::family_of(descriptor));
    if (::bind(descriptor, any_port.get(), any_port.size) != 0) return -1;
    local = endpoint::of(descriptor, ORIGINAL(getsockname));
  }
  if (!is_listed(descriptor, local, __builtin_return_address(0))) return original();
  if (option_of(descriptor, SOL_SOCKET, SO_ACCEPTCONN) == 1) return refuse_inherited();
  if (!placeholder::is_unused_tcp(descriptor)) return original();
  return make_call([&](call& current) { return listen_on(current, descriptor, *local, backlog); },
                   original);
}

INTERPOSE(int, accept4, int descriptor, sockaddr* address, socklen_t* size, int flags) {
  if (is_stray_listener(descriptor, __builtin_return_address(0))) return refuse_inherited();
  return on_socket(
      descriptor,
      [&](call& current) { return accept_on(current, descriptor, address, size, flags); },
      [&] { return ORIGINAL(accept4)(descriptor, address, size, flags); });
}

INTERPOSE(int, accept, int descriptor, sockaddr* address, socklen_t* size) {
  if (is_stray_listener(descriptor, __builtin_return_address(0))) return refuse_inherited();
  return on_socket(
      descriptor, [&](call& current) { return accept_on(current, descriptor, address, size, 0); },
      [&] { return ORIGINAL(accept)(descriptor, address, size); });
}

INTERPOSE(int, shutdown, int descriptor, int how) {
  const auto body = [&](call& current) {
    return current.locked([&](runtime& shared) -> ssize_t {
      if (const auto socket = shared.find<connection>(descriptor)) return -socket->shutdown(how);
      const auto listener = shared.find<listening_socket>(descriptor);
      if (listener && how != SHUT_WR) listener->close(/*reset=*/false);
      return not_carried;
    });
  };
  return on_socket(descriptor, body, [&] { return ORIGINAL(shutdown)(descriptor, how); });
}

INTERPOSE(int, getsockname, int descriptor, sockaddr* address, socklen_t* size) {
  const auto query = [&](const connection& socket) {
    socket.local.copy_to(socket.family, address, *size);
    return 0;
  };
  return ask(descriptor, query, [&] { return ORIGINAL(getsockname)(descriptor, address, size); });
}

INTERPOSE(int, getpeername, int descriptor, sockaddr* address, socklen_t* size) {
  const auto query = [&](const connection& socket) {
    if (socket.current() != connection::state::open) return -ENOTCONN;
    socket.remote.copy_to(socket.family, address, *size);
    return 0;
  };
  return ask(descriptor, query, [&] { return ORIGINAL(getpeername)(descriptor, address, size); });
}

INTERPOSE(int, getsockopt, int descriptor, int level, int name, void* value, socklen_t* size) {
  const auto original = [&] { return ORIGINAL(getsockopt)(descriptor, level, name, value, size); };
  const bool is_error = level == SOL_SOCKET && name == SO_ERROR;
  if (!is_error && (level != IPPROTO_TCP || name != TCP_INFO)) return original();
  const auto query = [&](connection& socket) {
    if (original() != 0) return -errno;
    if (is_error) {
      const int error = socket.take_error();
      std::memcpy(value, &error, *size);
    } else if (*size > 0 && socket.current() == connection::state::open) {
      static_cast<tcp_info*>(value)->tcpi_state = TCP_ESTABLISHED;
    }
    return 0;
  };
  return ask(descriptor, query, original);
}

INTERPOSE(int, ioctl, int descriptor, unsigned long request, ...) {
  std::va_list arguments;
  va_start(arguments, request);
  void* argument = va_arg(arguments, void*);
  va_end(arguments);
  const auto original = [&] { return ORIGINAL(ioctl)(descriptor, request, argument); };
  if (request != FIONREAD) return original();
  const auto query = [&](const connection& socket) {
    *static_cast<int*>(argument) = static_cast<int>(socket.unread());
    return 0;
  };
  return ask(descriptor, query, original);
}

}  // namespace preload
