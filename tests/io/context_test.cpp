#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <vector>

#include <usbrdma/core/detail/signal.hpp>
#include <usbrdma/core/scope.hpp>
#include <usbrdma/core/when.hpp>
#include <usbrdma/io/file.hpp>
#include <usbrdma/io/socket.hpp>

#include "support/process.hpp"
#include "support/test.hpp"

namespace {

/// Asks for a flush from inside a pass, before its tasks, and makes a task ready.
struct timed_flusher final : ur::detail::flusher, ur::detail::timer {
  void flush() noexcept override { flushed = true; }

  void on_expiry() noexcept override {
    is_lazy ? loop->request_lazy_flush(*this) : loop->request_flush(*this);
    expired.notify_all();
  }

  ur::detail::event_loop* loop = nullptr;
  bool is_lazy = false;
  bool flushed = false;
  ur::detail::signal expired;
};

ur::file scratch_file(ur::context& ctx) {
  return {ctx, std::filesystem::temp_directory_path(), O_TMPFILE | O_RDWR};
}

ur::task<bool> file_round_trips(ur::context& ctx) {
  const ur::file file = scratch_file(ctx);
  std::vector<int> out(300'000);
  std::iota(out.begin(), out.end(), 0);
  constexpr std::uint64_t beyond_4gib = std::uint64_t{5} << 30;
  co_await file.write(out, beyond_4gib);
  co_await file.sync();
  std::vector<int> in(out.size() + 10);
  const std::size_t count = co_await file.read(in, beyond_4gib);
  co_return count == out.size() * sizeof(int) &&
      file.size() == beyond_4gib + count&& std::equal(out.begin(), out.end(), in.begin());
}

void refuse_io_uring(unsigned number) {
  std::array<sock_filter, 4> rules{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | number),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{rules.size(), rules.data()};
  ur::detail::check(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl");
  ur::detail::check(::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), "seccomp");
}

}  // namespace

TEST_CASE("timers expire in order, however they are set and cleared") {
  struct entry final : ur::detail::timer {
    void on_expiry() noexcept override { fired->push_back(deadline()); }
    std::vector<ur::detail::time_point>* fired = nullptr;
  };
  std::mt19937_64 random(test::seed());
  std::vector<ur::detail::time_point> fired;
  std::vector<entry> entries(200);
  ur::detail::timer_heap heap;
  for (int step = 0; step < 2000; ++step) {
    entry& chosen = entries[random() % entries.size()];
    chosen.fired = &fired;
    heap.set(chosen, ur::detail::time_point(static_cast<int>(random() % 1000) * 1ms));
    heap.clear(entries[random() % entries.size()]);
  }
  const auto pending = std::count_if(entries.begin(), entries.end(), std::mem_fn(&entry::pending));
  heap.expire(ur::detail::time_point(1s));
  CHECK(std::ssize(fired) == pending);
  CHECK(std::is_sorted(fired.begin(), fired.end()));
}

ASYNC_TEST("a sleep lasts at least as long as asked") {
  const auto start = std::chrono::steady_clock::now();
  co_await ctx.sleep(20ms);
  CHECK(std::chrono::steady_clock::now() - start >= 20ms);
}

ASYNC_TEST("a file reads back what was written, and reads short only at its end") {
  const bool same = co_await file_round_trips(ctx);
  CHECK(same);
}

ASYNC_TEST("a file error names the path and the cause") {
  test::throws([&] { return ur::file(ctx, "/no/such\nfile"); },
               std::errc::no_such_file_or_directory, "/no/such\\x0afile");
  const ur::file full(ctx, "/dev/full", O_WRONLY);
  const std::string text = "text";
  co_await test::fails(full.write(text, 0), std::errc::no_space_on_device, "/dev/full");
}

TEST_CASE("on a ring of two entries, each operation ends once, however it is ended") {
  ur::context_options options;
  options.ring_entries = 2;
  options.spin = 0us;
  test::run(
      [](ur::context& ctx) -> ur::task<> {
        constexpr int count = 24;
        ur::acceptor door(ctx, "127.0.0.1:0");
        const ur::file file = scratch_file(ctx);
        std::vector<ur::socket> sockets;
        for (int i = 0; i < count; ++i) {
          ur::socket connected = co_await ur::socket::connect(ctx, door.address());
          sockets.push_back(std::move(connected));
        }
        int ended = 0;
        const auto listen = [&](ur::socket& socket) -> ur::task<> {
          std::vector<char> buffer(64);
          co_await test::fails(socket.recv(buffer), ur::errc::cancelled);
          ++ended;
        };
        const auto write = [&]() -> ur::task<> {
          const std::vector<char> data(1 << 18);
          const ur::result<> written = co_await ur::attempt(file.write(data, 0));
          CHECK((written || written.code() == ur::errc::cancelled));
          ++ended;
        };
        for (const std::string_view how : {"stop", "time out", "throw", "close"}) {
          const auto body = [&](ur::scope& children) -> ur::task<> {
            for (ur::socket& socket : sockets)
              children.spawn(ur::when_all(listen(socket), write()));
            if (how == "stop") children.request_stop();
            if (how == "throw") throw ur::error(ur::errc::peer_lost, "thrown");
            if (how == "close") sockets.clear();
            co_return;
          };
          ended = 0;
          const ur::result<> outcome =
              co_await ur::attempt(ur::with_timeout(ur::with_scope(body), 20ms));
          CHECK(outcome.has_value() == (how != "throw"));
          CHECK(ended == 2 * count);
        }
      },
      options);
}

TEST_CASE("where seccomp refuses io_uring, the context runs on epoll and says so once") {
  for (const int number : {EPERM, ENOSYS}) {
    test::child_process child([number] {
      ::unsetenv("USBRDMA_BACKEND");
      refuse_io_uring(static_cast<unsigned>(number));
      int warnings = 0;
      ur::set_log_sink([&](ur::log_level, std::string_view line) {
        warnings += line.starts_with("using epoll") ? 1 : 0;
      });
      const ur::context first;
      ur::context ctx;
      REQUIRE(ctx.backend() == ur::io_backend::epoll);
      REQUIRE(ctx.run(file_round_trips(ctx)));
      REQUIRE(warnings == 1);
    });
    CHECK(child.wait() == 0);
  }
}

ASYNC_TEST("a lazy flush follows the tasks of its pass, and any other precedes them") {
  for (const bool is_lazy : std::array{false, true}) {
    timed_flusher pending;
    pending.loop = &ur::detail::loop_of(ctx);
    pending.is_lazy = is_lazy;
    pending.loop->timers().set(pending, pending.loop->now());
    co_await pending.expired.wait();
    CHECK(pending.flushed == !is_lazy);
    co_await ctx.sleep(0s);
    CHECK(pending.flushed);
  }
}

TEST_CASE("a malformed variable is named") {
  for (const char* name : {"USBRDMA_LOG", "USBRDMA_BACKEND"}) {
    const test::scoped_variable bad(name, "loud");
    test::throws([] { return ur::context().backend(); }, ur::errc::invalid_argument, name);
  }
}

TEST_CASE("a context that is destroyed before its socket aborts") {
  test::child_process child([] {
    ::close(STDERR_FILENO);
    std::optional<ur::acceptor> door;
    ur::context ctx;
    door.emplace(ctx, "127.0.0.1:0");
  });
  CHECK(child.wait() == 128 + SIGABRT);
}
