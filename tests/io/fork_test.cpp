#include <sys/stat.h>

#include <usbrdma/core/when.hpp>
#include <usbrdma/io/detail/net/tcp.hpp>
#include <usbrdma/io/socket.hpp>

#include "support/process.hpp"
#include "support/test.hpp"

namespace {

bool is_socket(int number) {
  struct stat status{};
  return ::fstat(number, &status) == 0 && S_ISSOCK(status.st_mode);
}

void require_in_child(bool holds) {
  if (!holds) throw std::runtime_error("a descriptor is not what it should be");
}

}  // namespace

TEST_CASE("a forked child loses the descriptors that are marked, and keeps their numbers taken") {
  using ur::detail::descriptor;
  const descriptor owned = ur::detail::open_socket(AF_INET);
  const descriptor borrowed(::socket(AF_INET, SOCK_STREAM, 0));
  const descriptor unmarked(::socket(AF_INET, SOCK_STREAM, 0));
  const descriptor released(ur::detail::open_socket(AF_INET).release());
  const ur::detail::close_on_fork mark(borrowed.get());
  {
    const ur::detail::close_on_fork ended(unmarked.get());
  }
  test::child_process child([&] {
    require_in_child(!is_socket(owned.get()) && !is_socket(borrowed.get()));
    require_in_child(is_socket(unmarked.get()) && is_socket(released.get()));
    require_in_child(::fcntl(owned.get(), F_GETFD) == FD_CLOEXEC);

    // The child may reuse a number, and its own children then keep that.
    require_in_child(::dup2(unmarked.get(), owned.get()) >= 0);
    test::child_process grandchild([&] { require_in_child(is_socket(owned.get())); });
    require_in_child(grandchild.wait() == 0);
  });
  CHECK(child.wait() == 0);
  CHECK((is_socket(owned.get()) && is_socket(borrowed.get())));
}

ASYNC_TEST("a forked child inherits a plain socket") {
  ur::acceptor door(ctx, "127.0.0.1:0");
  const std::string address = door.address();
  auto ends = co_await ur::when_all(ur::socket::connect(ctx, address), door.accept());
  test::child_process child([&] {
    require_in_child(is_socket(std::get<0>(ends).native_handle()));
    require_in_child(is_socket(std::get<1>(ends).native_handle()));
    require_in_child(door.address() == address);
  });
  CHECK(child.wait() == 0);
}

TEST_CASE("a forked child can make a context, and aborts if it runs its parent's") {
  ur::context ctx;
  test::child_process good([] {
    ur::context own;
    own.run(own.sleep(1ms));
  });
  CHECK(good.wait() == 0);
  test::child_process bad([&] {
    ::close(STDERR_FILENO);
    ctx.run(ctx.sleep(1ms));
  });
  CHECK(bad.wait() == 128 + SIGABRT);
  ctx.run(ctx.sleep(1ms));
}

TEST_CASE("the port of a killed process is free at once") {
  // io_uring lets go of a socket after a time that varies, so one round may not show it.
  for (int round = 0; round < 30; ++round) {
    const test::line_pipe lines;
    test::child_process child([&] {
      ur::context ctx;
      ur::acceptor listening(ctx, "127.0.0.1:0");
      const auto announce = [&]() -> ur::task<> {
        co_await ctx.sleep(1ms);
        lines.put(listening.address());
      };
      ctx.run(ur::when_all(listening.accept(), announce()));
    });
    const std::string address = lines.get();
    child.signal(SIGKILL);
    REQUIRE(child.wait() == 128 + SIGKILL);
    ur::context ctx;
    REQUIRE_NOTHROW(ur::acceptor(ctx, address));
  }
}
