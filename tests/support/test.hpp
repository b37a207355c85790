#pragma once

#include <doctest/doctest.h>

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <ostream>
#include <random>
#include <string>
#include <string_view>

#include <usbrdma/core/result.hpp>
#include <usbrdma/io/context.hpp>
#include <usbrdma/io/timeout.hpp>

namespace ur = usbrdma;
using namespace std::chrono_literals;  // NOLINT(google-global-names-in-headers)

/// A test case whose body is a coroutine, with a fresh `ur::context& ctx`.
#define ASYNC_TEST(name) ASYNC_TEST_AS(name, DOCTEST_ANONYMOUS(async_test_))
#define ASYNC_TEST_AS(name, body)           \
  static ur::task<> body(ur::context& ctx); \
  TEST_CASE(name) { test::run(body); }      \
  static ur::task<> body([[maybe_unused]] ur::context& ctx)

namespace test {

/// How many assertions have run, on any thread.
int assertion_count();

/// Awaits a test's coroutine, and fails if no assertion ran in it. A harness that makes assertions
/// of its own uses this, since they would satisfy `run`.
inline ur::task<> must_assert(ur::task<> body) {
  const int before = assertion_count();
  co_await std::move(body);
  if (assertion_count() == before) FAIL_CHECK("the test's coroutine asserted nothing");
}

/// Runs `body(ctx)` to its end, and cancels it after `limit`. It fails if no assertion ran. A body
/// that GCC 12 leaves out never ends, so check_conditions.py looks for those.
template <class Body>
void run(Body body, const ur::context_options& options = {}, std::chrono::seconds limit = 120s) {
  const int before = assertion_count();
  ur::context ctx(options);
  ctx.run(ur::with_timeout(body(ctx), limit));
  if (assertion_count() == before) FAIL("the test's coroutine asserted nothing");
}

/// Awaits `operand`, and checks that it fails with `code` and a message that holds `words`. Use it
/// in place of CHECK_THROWS, and never put a co_await inside an assertion.
template <class A, class Code>
ur::task<> fails(A operand, Code code, std::string_view words = "") {
  const auto outcome = co_await ur::attempt(std::move(operand));
  const std::string what = outcome ? "it succeeded" : outcome.error().what();
  INFO(what);
  CHECK((outcome.code() == code));
  CHECK(what.find(words) != std::string::npos);
}

/// The same for a plain call.
template <class Call, class Code>
void throws(Call call, Code code, std::string_view words = "") {
  try {
    static_cast<void>(call());
    FAIL_CHECK("it succeeded");
  } catch (const ur::error& failure) {
    const std::string what = failure.what();
    INFO(what);
    CHECK((failure.code() == code));
    CHECK(what.find(words) != std::string::npos);
  }
}

/// Lets the loop run until `condition()` holds, and fails the test if it never does.
template <class Condition>
ur::task<> eventually(ur::context& ctx, Condition condition, std::chrono::seconds limit = 30s) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  bool has_held = condition();
  while (!has_held && std::chrono::steady_clock::now() < deadline) {
    co_await ctx.sleep(2ms);
    has_held = condition();
  }
  REQUIRE(has_held);
}

/// USBRDMA_TEST_SEED, or a fresh seed. It is printed, so that a failure can be replayed.
inline std::uint64_t seed() {
  const char* given = std::getenv("USBRDMA_TEST_SEED");
  const std::uint64_t value = given != nullptr ? std::stoull(given) : std::random_device()();
  std::printf("USBRDMA_TEST_SEED=%llu\n", static_cast<unsigned long long>(value));
  return value;
}

/// Sets an environment variable for as long as it lives.
class scoped_variable {
 public:
  scoped_variable(const char* name, const std::string& value) : name_(name) {
    if (const char* old = std::getenv(name)) before_ = old;
    REQUIRE(::setenv(name, value.c_str(), 1) == 0);
  }

  scoped_variable(const scoped_variable&) = delete;
  scoped_variable& operator=(const scoped_variable&) = delete;
  ~scoped_variable() {
    CHECK((before_ ? ::setenv(name_, before_->c_str(), 1) : ::unsetenv(name_)) == 0);
  }

 private:
  const char* name_;
  std::optional<std::string> before_;
};

}  // namespace test
