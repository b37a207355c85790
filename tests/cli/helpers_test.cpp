#include <doctest/doctest.h>

#include <chrono>
#include <vector>

#include "bench/histogram.hpp"
#include "bench/pattern.hpp"
#include "units.hpp"

using cover = cli::pattern::cover;

TEST_CASE("a whole pattern shows a change to any byte") {
  for (const std::size_t size : {1, 7, 8, 9, 5003}) {
    std::vector<std::byte> bytes(size);
    const cli::pattern contents(1, 2);
    contents.fill(bytes);
    CHECK_FALSE(contents.mismatch(bytes).has_value());
    for (std::size_t i = 0; i < size; ++i) {
      bytes[i] ^= std::byte{1};
      REQUIRE(contents.mismatch(bytes).value_or(size) == i / 8 * 8);
      bytes[i] ^= std::byte{1};
    }
  }
}

TEST_CASE("a sampled pattern shows a stale 4 KiB anywhere, and a stale end") {
  std::vector<std::byte> stale(30'003);
  cli::pattern(1, 1).fill(stale);
  const cli::pattern contents(1, 2, cover::sampled);
  for (std::size_t start = 0; start < stale.size() - 3; start += 1000) {
    std::vector<std::byte> bytes = stale;
    contents.fill(bytes);
    CHECK_FALSE(contents.mismatch(bytes).has_value());
    std::copy_n(&stale[start], std::min<std::size_t>(4096, stale.size() - start), &bytes[start]);
    CHECK(contents.mismatch(bytes).has_value());
  }
}

TEST_CASE("a pattern shows bytes of another stream or another place") {
  std::vector<std::byte> bytes(1024);
  cli::pattern(1, 2).fill(bytes);
  CHECK(cli::pattern(2, 2).mismatch(bytes).has_value());
  CHECK(cli::pattern(2, 1).mismatch(bytes).has_value());
  const std::span<const std::byte> rest = std::span(bytes).subspan(128);
  CHECK(cli::pattern(1, 2).mismatch(rest).has_value());
  CHECK_FALSE(cli::pattern(1, 2).from(128, cover::whole).mismatch(rest).has_value());
}

TEST_CASE("percentiles are right to 0.2% at every scale") {
  for (const std::int64_t step : {1LL, 37LL, 1'000'003LL, 50'000'000'000'000'000LL}) {
    cli::histogram times;
    CHECK(times.percentile(50).count() == 0);
    for (int i = 1; i <= 100; ++i) times.add(std::chrono::nanoseconds(i * step));
    for (const double percent : {1, 50, 99, 100}) {
      const double exact = percent * static_cast<double>(step) * 1e-9;
      CHECK(std::abs(times.percentile(percent).count() / exact - 1) <= 0.002);
    }
  }
}

TEST_CASE("rates are read in bits or bytes, and refused where they could be either") {
  CHECK(cli::parse_rate("2gbit") == 250'000'000);
  CHECK(cli::parse_rate("500Mbit/s") == 62'500'000);
  CHECK(cli::parse_rate("100MB/s") == 100'000'000);
  CHECK(cli::parse_rate("1MiB") == 1 << 20);
  CHECK(cli::parse_rate("100MBps") == 100'000'000);
  for (const char* text : {"100Mbps", "100mbps", "0.1Gb/s", "100 Mbits/sec", "100000kb/s"}) {
    CHECK(cli::parse_rate(text) == 12'500'000);
  }
  for (const double rate : {15'062'500.0, 992'500'000.0}) {
    CHECK(cli::parse_rate(cli::format_rate(rate)) == static_cast<std::uint64_t>(rate));
  }
  for (const char* text :
       {"", "0", "-1MB", "2gb/s", "ps", "bps", "7bps", "fast", "1e9", "inf", "bit"}) {
    CHECK_THROWS_AS(cli::parse_rate(text), std::invalid_argument);
  }
}
