// Listening at a name while the resolver does not answer, or answers with the loopback.

#include <dlfcn.h>
#include <netdb.h>

#include <semaphore>

#include <usbrdma/io/socket.hpp>

#include "support/channels.hpp"

namespace {

/// A look-up of a name that starts with "slow" takes one, and then finds the loopback or nothing.
std::counting_semaphore<> resolver_answers(0);

}  // namespace

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int getaddrinfo(const char* host, const char* service, const addrinfo* hints,
                           addrinfo** found) {
  static const auto real = reinterpret_cast<decltype(&getaddrinfo)>(::dlsym(RTLD_NEXT, __func__));
  const std::string_view name = host != nullptr ? host : "";
  if (name == "own-name" && (hints->ai_flags & AI_NUMERICHOST) == 0)
    return real("127.0.1.1", service, hints, found);
  if (!name.starts_with("slow") || (hints->ai_flags & AI_NUMERICHOST) != 0) {
    return real(host, service, hints, found);
  }
  if (!resolver_answers.try_acquire_for(20s) || name == "slow-unknown") return EAI_NONAME;
  return real("127.0.0.1", service, hints, found);
}

ASYNC_TEST("the loop goes on while the name of a listener or an acceptor is resolved") {
  ur::listener listening = ur::listen(ctx, "slow:0");
  ur::acceptor plain(ctx, "slow:0");
  co_await test::fails(ur::with_timeout(listening.accept(), 5ms), ur::errc::timed_out);
  co_await test::fails(ur::with_timeout(plain.accept(), 5ms), ur::errc::timed_out);
  resolver_answers.release(2);
  const std::string address = listening.addresses().at(0);
  CHECK(address.starts_with("127.0.0.1:"));
  co_await ur::when_all(ur::connect(ctx, address), listening.accept());
  const std::string plain_address = plain.address();
  co_await ur::when_all(ur::socket::connect(ctx, plain_address), plain.accept());
}

ASYNC_TEST("a name that is slow not to be found fails accept, and closing ends the wait for one") {
  ur::listener unknown = ur::listen(ctx, "slow-unknown:0");
  resolver_answers.release();
  co_await test::fails(unknown.accept(), ur::errc::host_not_found, "slow-unknown");
  test::throws([&] { return unknown.addresses(); }, ur::errc::host_not_found);

  ur::listener listening = ur::listen(ctx, "slow:0");
  ur::acceptor plain(ctx, "slow:0");
  const auto close = [&]() -> ur::task<> {
    co_await ctx.sleep(1ms);
    listening.close();
    plain.close();
    resolver_answers.release(2);
  };
  co_await ur::when_all(test::fails(listening.accept(), ur::errc::cancelled),
                        test::fails(plain.accept(), ur::errc::cancelled), close());
}

TEST_CASE("outside a task, listen waits for its name and throws if there is none") {
  ur::context ctx;
  resolver_answers.release();
  test::throws([&] { return ur::listen(ctx, "slow-unknown:0"); }, ur::errc::host_not_found);
}

TEST_CASE("listening at a name that means the loopback warns, unless the name says so") {
  ur::context ctx;
  std::vector<std::string> lines;
  ur::set_log_sink([&](ur::log_level, std::string_view line) { lines.emplace_back(line); });
  for (const char* address : {"localhost:0", "127.0.1.1:0", "own-name:0"}) ur::listen(ctx, address);
  ur::set_log_sink({});
  REQUIRE(lines.size() == 1);
  CHECK(lines[0].starts_with("listening at \"own-name\" serves only this machine"));
  CHECK(lines[0].find("127.0.1.1") != std::string::npos);
}
