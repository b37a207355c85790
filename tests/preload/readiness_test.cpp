// Waiting for several descriptors.

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/select.h>

#include <csignal>
#include <functional>
#include <thread>

#include "sockets.hpp"

namespace test::readiness {

void control(int epoll, int operation, int socket, std::uint32_t events) {
  epoll_event event{.events = events, .data = {.fd = socket}};
  REQUIRE(outcome(::epoll_ctl(epoll, operation, socket, &event)) == 0);
}

/// The descriptor that is reported, or -1.
int next_of(int epoll, int milliseconds = patience_ms) {
  epoll_event event{};
  const long count = outcome(::epoll_wait(epoll, &event, 1, milliseconds));
  REQUIRE(count >= 0);
  return count == 0 ? -1 : event.data.fd;
}

TEST_CASE("poll, select and epoll wake for a socket or for another descriptor, soon or late") {
  const connection ends(either_port());
  const owned bell(::eventfd(0, 0));
  const owned epoll(::epoll_create1(0));
  control(epoll, EPOLL_CTL_ADD, ends.server, EPOLLIN);
  control(epoll, EPOLL_CTL_ADD, bell, EPOLLIN);
  const std::array<std::function<int()>, 3> waits{
      [&] {
        std::array<pollfd, 3> asked{{{ends.server, POLLIN, 0}, {-1, POLLIN, 0}, {bell, POLLIN, 0}}};
        CHECK(::poll(asked.data(), asked.size(), patience_ms) == 1);
        return asked[asked[0].revents != 0 ? 0 : 2].fd;
      },
      [&] {
        fd_set asked{};
        FD_SET(ends.server, &asked);
        FD_SET(bell, &asked);
        CHECK(::select(FD_SETSIZE, &asked, nullptr, nullptr, nullptr) == 1);
        return FD_ISSET(bell, &asked) ? int(bell) : int(ends.server);
      },
      [&] { return next_of(epoll); }};

  for (const std::function<int()>& wait : waits) {
    for (const std::chrono::milliseconds delay : {2ms, 30ms}) {
      for (const auto& [from, to] : {std::pair<int, int>{ends.client, ends.server}, {bell, bell}}) {
        std::uint64_t word = 1;
        const std::jthread sender([from, word, delay] {
          std::this_thread::sleep_for(delay);
          CHECK(::write(from, &word, sizeof word) == sizeof word);
        });
        CHECK(wait() == to);
        CHECK(::read(to, &word, sizeof word) == sizeof word);
      }
    }
  }
  CHECK(events_of(ends.server, POLLIN, 15) == 0);
  CHECK(next_of(epoll, 15) == -1);
}

TEST_CASE("epoll reports a level again, an edge once, and nothing after a one-shot or a removal") {
  connection ends(either_port());
  const owned epoll(::epoll_create1(0));
  control(epoll, EPOLL_CTL_ADD, ends.server, EPOLLIN);
  epoll_event event{};
  CHECK(outcome(::epoll_ctl(epoll, EPOLL_CTL_ADD, ends.server, &event)) == -EEXIST);
  CHECK(outcome(::epoll_ctl(epoll, EPOLL_CTL_MOD, ends.client, &event)) == -ENOENT);
  say(ends.client, "a");
  CHECK(events_of(epoll, POLLIN) == POLLIN);
  CHECK(next_of(epoll) == ends.server);
  CHECK(next_of(epoll, 0) == ends.server);

  control(epoll, EPOLL_CTL_MOD, ends.server, EPOLLIN | EPOLLET);
  CHECK(next_of(epoll, 0) == ends.server);
  CHECK(next_of(epoll, 0) == -1);
  say(ends.client, "b");
  CHECK(next_of(epoll) == ends.server);

  control(epoll, EPOLL_CTL_MOD, ends.server, EPOLLIN | EPOLLONESHOT);
  CHECK(next_of(epoll, 0) == ends.server);
  say(ends.client, "c");
  CHECK(hear(ends.server, 3) == "abc");
  control(epoll, EPOLL_CTL_MOD, ends.server, EPOLLIN | EPOLLONESHOT);
  CHECK(next_of(epoll, 0) == -1);
  say(ends.client, "d");
  CHECK(next_of(epoll) == ends.server);
  CHECK(next_of(epoll, 0) == -1);

  control(epoll, EPOLL_CTL_DEL, ends.server, 0);
  control(epoll, EPOLL_CTL_ADD, ends.client, EPOLLOUT);
  ends.client = {};
  CHECK(next_of(epoll, 0) == -1);
}

TEST_CASE("a full socket gives an edge when it has room again") {
  const connection ends(either_port());
  const std::size_t sent = fill(ends.client);
  const owned epoll(::epoll_create1(0));
  control(epoll, EPOLL_CTL_ADD, ends.client, EPOLLOUT | EPOLLET);
  const std::jthread reader([&] { CHECK(hear(ends.server, sent).size() == sent); });
  CHECK(next_of(epoll) == ends.client);
}

TEST_CASE("an epoll that is waited on sees a socket that another thread adds") {
  const connection ends(either_port());
  const owned epoll(::epoll_create1(0));
  const std::jthread waiter([&] { CHECK(next_of(epoll) == ends.client); });
  std::this_thread::sleep_for(30ms);
  control(epoll, EPOLL_CTL_ADD, ends.client, EPOLLOUT);
}

TEST_CASE("a socket may be given to epoll before it listens or connects") {
  const std::uint16_t port = either_port();
  const owned epoll(::epoll_create1(0));
  const owned listener = bound_to(port);
  const owned client(::socket(AF_INET, SOCK_STREAM, 0));
  control(epoll, EPOLL_CTL_ADD, listener, EPOLLIN);
  control(epoll, EPOLL_CTL_ADD, client, EPOLLIN);
  REQUIRE(::listen(listener, 1) == 0);
  REQUIRE(connect_to(client, port) == 0);
  CHECK(next_of(epoll) == listener);
  const owned server(::accept(listener, nullptr, nullptr));
  CHECK(next_of(epoll, 0) == -1);
  say(server, "x");
  CHECK(next_of(epoll) == client);
}

TEST_CASE("ppoll lets in a signal that was blocked") {
  const connection ends(either_port());
  REQUIRE((std::signal(SIGUSR2, [](int) {}) != SIG_ERR));
  sigset_t blocked{};
  sigset_t before{};
  REQUIRE(::sigaddset(&blocked, SIGUSR2) == 0);
  REQUIRE(::pthread_sigmask(SIG_BLOCK, &blocked, &before) == 0);
  REQUIRE(::raise(SIGUSR2) == 0);
  CHECK(events_of(ends.server, POLLIN, 15) == 0);
  pollfd asked{ends.server, POLLIN, 0};
  CHECK(outcome(::ppoll(&asked, 1, nullptr, &before)) == -EINTR);
  REQUIRE(::raise(SIGUSR2) == 0);
  const timespec at_once{};
  CHECK(outcome(::ppoll(&asked, 1, &at_once, &before)) == -EINTR);
  REQUIRE(::pthread_sigmask(SIG_SETMASK, &before, nullptr) == 0);
}

}  // namespace test::readiness
