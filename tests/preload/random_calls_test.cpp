// Makes the same random calls on a TCP connection and on a carried one, and compares every result.

#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/uio.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <functional>
#include <random>
#include <thread>
#include <vector>

#include "sockets.hpp"

namespace test::random_calls {

volatile std::sig_atomic_t broken_pipes = 0;

/// All that can be seen of a socket without changing it.
std::string describe(int socket) {
  if (socket < 0) return "closed";
  int unread = -1;
  REQUIRE(::ioctl(socket, FIONREAD, &unread) == 0);
  sockaddr_in peer{};
  socklen_t size = sizeof peer;
  const long has_peer = outcome(::getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &size));
  return "events " + std::to_string(events_of(socket, POLLIN | POLLOUT | POLLRDHUP, 0)) + ", " +
         std::to_string(unread) + " unread, getpeername " + std::to_string(has_peer);
}

/// One of the two worlds that are compared.
struct world {
  explicit world(std::uint16_t port) : port(port), marker(port) {}

  /// What was sent before this is, for the most part, dealt with, and so is any answer to it.
  void settle() const {
    for (int trip = 0; trip < 2; ++trip) {
      say(marker.client, "?");
      hear(marker.server, 1);
      say(marker.server, "!");
      hear(marker.client, 1);
    }
  }

  std::string state() const { return describe(ends[0]) + " | " + describe(ends[1]); }

  std::uint16_t port;
  connection marker;
  std::array<owned, 2> ends;
};

struct step {
  std::string name;
  std::function<std::string(owned&)> make;
};

std::string text_of(long result) { return std::to_string(outcome(result)); }

/// Three pieces, of which one is empty.
std::array<iovec, 3> pieces_of(std::string& text) {
  const std::size_t first = text.size() / 3;
  return {{{text.data(), first}, {nullptr, 0}, {text.data() + first, text.size() - first}}};
}

step send_step(std::string data, unsigned form) {
  const auto make = [data, form](owned& socket) mutable {
    std::array<iovec, 3> pieces = pieces_of(data);
    msghdr message{};
    message.msg_iov = pieces.data();
    message.msg_iovlen = pieces.size();
    broken_pipes = 0;
    const std::string result =
        text_of(form == 0   ? ::write(socket, data.data(), data.size())
                : form == 1 ? ::send(socket, data.data(), data.size(), MSG_NOSIGNAL)
                : form == 2 ? ::writev(socket, pieces.data(), pieces.size())
                : form == 3 ? ::sendto(socket, data.data(), data.size(), 0, nullptr, 0)
                            : ::sendmsg(socket, &message, 0));
    return result + ", SIGPIPEs: " + std::to_string(broken_pipes);
  };
  return {"send " + std::to_string(data.size()) + " in form " + std::to_string(form), make};
}

step receive_step(std::size_t size, unsigned form) {
  const auto make = [size, form](owned& socket) {
    std::string room(size, '.');
    std::array<iovec, 3> pieces = pieces_of(room);
    msghdr message{};
    message.msg_iov = pieces.data();
    message.msg_iovlen = pieces.size();
    const std::string result =
        text_of(form == 0   ? ::read(socket, room.data(), size)
                : form == 1 ? ::recv(socket, room.data(), size, MSG_PEEK)
                : form == 2 ? ::readv(socket, pieces.data(), pieces.size())
                : form == 3 ? ::recv(socket, room.data(), size, MSG_TRUNC)
                : form == 4 ? ::recvfrom(socket, room.data(), size, MSG_WAITALL, nullptr, nullptr)
                            : ::recvmsg(socket, &message, 0));
    return result + ", hash " + std::to_string(std::hash<std::string>()(room));
  };
  return {"receive " + std::to_string(size) + " in form " + std::to_string(form), make};
}

std::string select_now(int socket) {
  std::array<fd_set, 3> sets{};
  for (fd_set& each : sets) FD_SET(socket, &each);
  timeval at_once{};
  std::string result = text_of(::select(socket + 1, sets.data(), &sets[1], &sets[2], &at_once));
  for (const fd_set& each : sets) result += FD_ISSET(socket, &each) ? " yes" : " no";
  return result;
}

std::string epoll_now(int socket, std::uint32_t wanted) {
  const owned epoll(::epoll_create1(0));
  epoll_event event{.events = wanted, .data = {.u64 = 7}};
  REQUIRE(::epoll_ctl(epoll, EPOLL_CTL_ADD, socket, &event) == 0);
  event = {};
  const std::string result = text_of(::epoll_wait(epoll, &event, 1, 0));
  return result + " " + std::to_string(event.events + 0) + " " + std::to_string(event.data.u64 + 0);
}

/// `room` is what the peer's kernel is sure to take at once.
step random_step(std::mt19937& dice, std::size_t room) {
  const auto below = [&](std::size_t limit) { return static_cast<unsigned>(dice() % limit); };
  const auto size = [&] { return std::array<std::size_t, 4>{1, 20, 3000, 40'000}[below(4)]; };
  const unsigned choice = below(40);
  if (choice < 14) {
    return send_step(
        std::to_string(dice()).append(pattern(size())).substr(0, std::min(size(), room)), below(5));
  }
  if (choice < 27) return receive_step(size(), below(6));
  if (choice < 29) return {"select", select_now};
  if (choice < 31) {
    const std::uint32_t wanted = dice() & (EPOLLIN | EPOLLOUT | EPOLLRDHUP | EPOLLET);
    return {"epoll", [wanted](owned& socket) { return epoll_now(socket, wanted); }};
  }
  if (choice < 33)
    return {"SO_ERROR", [](owned& socket) { return text_of(pending_error(socket)); }};
  if (choice < 35) {
    return {"move to a copy", [by_fcntl = below(2) == 0](owned& socket) {
              socket = owned(by_fcntl ? ::fcntl(socket, F_DUPFD, 0) : ::dup(socket));
              return "";
            }};
  }
  if (choice < 38) {
    const int how = std::array{SHUT_RD, SHUT_WR, SHUT_WR, SHUT_RDWR}[below(4)];
    return {"shutdown " + std::to_string(how),
            [how](owned& socket) { return text_of(::shutdown(socket, how)); }};
  }
  const bool resets = below(3) == 0;
  return {resets ? "reset" : "close", [resets](owned& socket) {
            if (resets) set_option(socket, SOL_SOCKET, SO_LINGER, linger{1, 0});
            return text_of(::close(socket.release()));
          }};
}

void compare(world& kernel, world& carried, std::mt19937& dice) {
  for (world* each : {&kernel, &carried}) {
    each->ends = connected(each->marker.listener, each->port);
    for (const int end : each->ends) REQUIRE(::fcntl(end, F_SETFL, O_NONBLOCK) == 0);
  }
  std::string history;
  INFO("after:", history);
  std::array<std::size_t, 2> room{60'000, 60'000};
  for (int count = 0; count < 40; ++count) {
    const std::size_t side = dice() % 2;
    if (kernel.ends[side] < 0) continue;
    const step next = random_step(dice, room[side]);
    history += "\n  end " + std::to_string(side) + ": " + next.name;
    const std::string expected = next.make(kernel.ends[side]);
    REQUIRE(next.make(carried.ends[side]) == expected);
    if (next.name.starts_with("send")) room[side] -= std::size_t(std::max(0, std::stoi(expected)));

    const auto deadline =
        std::chrono::steady_clock::now() + std::chrono::milliseconds(patience_ms / 6);
    do {
      kernel.settle();
      carried.settle();
    } while (carried.state() != kernel.state() && std::chrono::steady_clock::now() < deadline);
    REQUIRE(carried.state() == kernel.state());
  }
}

unsigned variable(const char* name, unsigned otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? static_cast<unsigned>(std::stoul(value)) : otherwise;
}

TEST_CASE("random sequences of socket calls give the same results as on TCP") {
  REQUIRE((std::signal(SIGPIPE, [](int) { broken_pipes = broken_pipes + 1; }) != SIG_ERR));
  world kernel(plain_port);
  world carried(carried_port);
  const unsigned first = variable("USBRDMA_TEST_SEED", std::random_device()());
  MESSAGE("USBRDMA_TEST_SEED=", first);
  for (unsigned run = 0; run < variable("USBRDMA_TEST_RUNS", 100); ++run) {
    INFO("USBRDMA_TEST_SEED=", first + run);
    std::mt19937 dice(first + run);
    compare(kernel, carried, dice);
  }
}

}  // namespace test::random_calls
