// Calls that block: threads, timeouts, signals and streams.

#include <pthread.h>
#include <sys/mman.h>
#include <sys/sendfile.h>

#include <atomic>
#include <chrono>
#include <csetjmp>
#include <csignal>
#include <random>
#include <thread>
#include <vector>

#include "sockets.hpp"

extern "C" [[gnu::weak]] void __lsan_disable();
extern "C" [[gnu::weak]] void __lsan_enable();

namespace test::blocking {

std::atomic<int> handled = 0;

void handle_with(int flags, void (*handler)(int) = [](int) { ++handled; }) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = flags;
  REQUIRE(::sigaction(SIGUSR1, &action, nullptr) == 0);
  handled = 0;
}

/// Signals the calling thread again and again, for as long as the result lives.
std::jthread keep_signalling(std::chrono::milliseconds period) {
  return std::jthread([target = ::pthread_self(), period](const std::stop_token& stop) {
    for (int count = 0; count < 5000 && !stop.stop_requested(); ++count) {
      std::this_thread::sleep_for(period);
      CHECK(::pthread_kill(target, SIGUSR1) == 0);
    }
  });
}

TEST_CASE("threads stream both ways on several connections at once") {
  const std::uint16_t port = either_port();
  const owned listener = listening_on(port);
  const std::string data = pattern(9 << 20);
  std::vector<std::array<owned, 2>> pairs;
  for (int count = 0; count < 3; ++count) pairs.push_back(connected(listener, port));
  std::vector<std::jthread> threads;
  for (const std::array<owned, 2>& ends : pairs) {
    for (const int end : ends) {
      threads.emplace_back([&data, end] {
        std::mt19937 dice(static_cast<unsigned>(end));
        for (std::string_view rest = data; !rest.empty();) {
          const std::string_view piece = rest.substr(0, std::size_t{1} << (dice() % 22));
          say(end, piece);
          rest.remove_prefix(piece.size());
        }
        CHECK(::shutdown(end, SHUT_WR) == 0);
      });
      threads.emplace_back([&data, end] { CHECK((hear(end, data.size() + 1) == data)); });
    }
  }
}

TEST_CASE("a send that no call follows still arrives") {
  const connection ends(either_port());
  std::jthread reader([&] { CHECK(hear(ends.server, 5) == "hello"); });
  std::this_thread::sleep_for(50ms);
  say(ends.client, "hello");
}

TEST_CASE("a connection that nobody reads slows its sender, and holds up no other") {
  const std::uint16_t port = either_port();
  connection stuck(port);
  const std::size_t sent = fill(stuck.client);
  const std::array<owned, 2> other = connected(stuck.listener, port);
  const std::string data = pattern(1 << 20);
  std::jthread sender([&] { say(other[0], data); });
  CHECK((hear(other[1], data.size()) == data));

  stuck.client = {};
  CHECK(hear(stuck.server, sent + 1).size() == sent);
}

TEST_CASE("SO_RCVTIMEO and SO_SNDTIMEO end a wait") {
  const std::uint16_t port = either_port();
  const owned listener = listening_on(port);
  const timeval limit{.tv_sec = 0, .tv_usec = 30'000};
  set_option(listener, SOL_SOCKET, SO_RCVTIMEO, limit);
  CHECK(outcome(::accept(listener, nullptr, nullptr)) == -EAGAIN);

  const auto [client, server] = connected(listener, port);
  char byte = 0;
  const auto start = std::chrono::steady_clock::now();
  CHECK(outcome(::recv(server, &byte, 1, 0)) == -EAGAIN);  // It has its listener's timeout.
  CHECK(std::chrono::steady_clock::now() - start >= 20ms);

  set_option(client, SOL_SOCKET, SO_SNDTIMEO, limit);
  const std::string data(32 << 20, 'x');
  const long sent = outcome(::send(client, data.data(), data.size(), 0));
  CHECK((sent > 0 && sent < std::ssize(data)));
}

TEST_CASE("a signal interrupts a wait") {
  const connection ends(either_port());
  handle_with(0);
  char byte = 0;
  // One comes while the thread runs the loop, and the other while it sleeps.
  for (const std::chrono::milliseconds period : {2ms, 40ms}) {
    const std::jthread signals = keep_signalling(period);
    CHECK(outcome(::recv(ends.server, &byte, 1, 0)) == -EINTR);
    CHECK(outcome(::accept(ends.listener, nullptr, nullptr)) == -EINTR);
  }
}

TEST_CASE("SA_RESTART resumes a receive, but not a poll, a timeout or a send that has begun") {
  const connection ends(either_port());
  handle_with(SA_RESTART);
  const std::jthread signals = keep_signalling(5ms);
  std::jthread sender([&] {
    for (int count = 0; count < 200 && handled < 10; ++count) std::this_thread::sleep_for(5ms);
    say(ends.client, "late");
  });
  CHECK(hear(ends.server, 4) == "late");

  pollfd asked{ends.server, POLLIN, 0};
  CHECK(outcome(::poll(&asked, 1, -1)) == -EINTR);
  std::string data(32 << 20, 'x');
  set_option(ends.server, SOL_SOCKET, SO_RCVTIMEO, timeval{.tv_sec = 60, .tv_usec = 0});
  CHECK(outcome(::recv(ends.server, data.data(), 1, 0)) == -EINTR);
  const long sent = outcome(::send(ends.client, data.data(), data.size(), 0));
  CHECK((sent > 0 && sent < std::ssize(data)));
}

TEST_CASE("a handler may use a connection, and leave by longjmp") {
  // The wait that is left is never freed.
  if (__lsan_disable != nullptr) __lsan_disable();
  static sigjmp_buf escape;
  static int client = -1;
  const connection ends(either_port());
  client = ends.client;
  handle_with(0, [](int) {
    if (::write(client, "bye", 3) == 3) ::siglongjmp(escape, 1);
  });
  static std::atomic<bool> may_jump;
  may_jump = false;
  const std::jthread signal([target = ::pthread_self()] {
    do std::this_thread::sleep_for(100ms);
    while (!may_jump);
    CHECK(::pthread_kill(target, SIGUSR1) == 0);
  });
  if (sigsetjmp(escape, 1) == 0) {
    may_jump = true;
    char byte = 0;
    FAIL("the receive gave ", outcome(::read(ends.client, &byte, 1)));
  }
  if (__lsan_enable != nullptr) __lsan_enable();
  CHECK(hear(ends.server, 3) == "bye");
  say(ends.server, "again");
  CHECK(hear(ends.client, 5) == "again");
}

TEST_CASE("a thread that waits can be cancelled") {
  const connection ends(either_port());
  const auto receive = [](void* socket) -> void* {
    char byte = 0;
    return ::read(*static_cast<const owned*>(socket), &byte, 1) < 0 ? nullptr : socket;
  };
  pthread_t thread{};
  REQUIRE(::pthread_create(&thread, nullptr, receive, const_cast<owned*>(&ends.server)) == 0);
  std::this_thread::sleep_for(50ms);
  void* result = nullptr;
  REQUIRE(::pthread_cancel(thread) == 0);
  REQUIRE(::pthread_join(thread, &result) == 0);
  CHECK(result == PTHREAD_CANCELED);
  say(ends.client, "on");
  CHECK(hear(ends.server, 2) == "on");
}

TEST_CASE("shutdown wakes the threads that wait in recv and in accept") {
  const connection ends(either_port());
  const std::jthread reader([&] { CHECK(hear(ends.server, 1).empty()); });
  const std::jthread acceptor(
      [&] { CHECK(outcome(::accept(ends.listener, nullptr, nullptr)) == -EINVAL); });
  std::this_thread::sleep_for(30ms);
  CHECK(::shutdown(ends.server, SHUT_RD) == 0);
  CHECK(::shutdown(ends.listener, SHUT_RDWR) == 0);
}

TEST_CASE("streams, sendfile and the calls for several messages carry their bytes") {
  connection ends(either_port());
  const std::string data = pattern(700'000);
  const owned file(::memfd_create("data", 0));
  REQUIRE(::write(file, data.data(), data.size()) == std::ssize(data));
  const std::jthread sender([&] {
    off_t offset = 10;
    CHECK(::sendfile(ends.client, file, &offset, 1 << 20) == std::ssize(data) - 10);
    CHECK(offset == std::ssize(data));
    std::string words = "onetwo";
    std::array<iovec, 2> pieces{{{words.data(), 3}, {&words[3], 3}}};
    std::array<mmsghdr, 2> messages{};
    for (const std::size_t index : {0, 1}) {
      messages[index].msg_hdr.msg_iov = &pieces[index];
      messages[index].msg_hdr.msg_iovlen = 1;
    }
    CHECK(::sendmmsg(ends.client, messages.data(), 2, 0) == 2);
    const int number = ends.client.release();
    FILE* stream = ::fdopen(number, "w");
    CHECK(::fileno(stream) == number);
    CHECK(std::fprintf(stream, "%d", 3) == 1);
    CHECK(std::fclose(stream) == 0);
  });
  CHECK((hear(ends.server, 1 << 20) == data.substr(10) + "onetwo3"));
}

TEST_CASE("a descriptor that is put in a connection's place is the kernel's") {
  const connection ends(either_port());
  const owned file(::memfd_create("data", 0));
  REQUIRE(::dup2(file, ends.client) == ends.client);
  CHECK(hear(ends.server, 1).empty());
  // The library does not see this one.
  REQUIRE(::syscall(SYS_dup3, int(file), int(ends.server), 0) == ends.server);
  CHECK(::write(ends.client, "one", 3) == 3);
  CHECK(::write(ends.server, "two", 3) == 3);
  CHECK(::lseek(file, 0, SEEK_END) == 6);
}

}  // namespace test::blocking
