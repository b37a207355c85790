#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include <usbrdma/core/detail/text.hpp>
#include <usbrdma/protocol/engine.hpp>

namespace sim {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)
using namespace usbrdma::detail;       // NOLINT(google-build-using-namespace)
using usbrdma::access;
using usbrdma::errc;
using usbrdma::priority;

/// SplitMix64 and integer arithmetic, so that a seed means the same with any standard library.
class random_source {
 public:
  explicit random_source(std::uint64_t seed) : state_(seed) {}

  std::uint64_t next() noexcept {
    std::uint64_t value = state_ += 0x9e37'79b9'7f4a'7c15U;
    value = (value ^ (value >> 30)) * 0xbf58'476d'1ce4'e5b9U;
    value = (value ^ (value >> 27)) * 0x94d0'49bb'1331'11ebU;
    return value ^ (value >> 31);
  }

  std::uint64_t below(std::uint64_t bound) noexcept { return next() % bound; }
  bool one_in(std::uint64_t times) noexcept { return times != 0 && below(times) == 0; }

  /// From `least` to `most`, with each power of two as likely as any other.
  std::uint64_t spread(std::uint64_t least, std::uint64_t most) noexcept {
    const std::uint64_t first = std::bit_width(least);
    const std::uint64_t top = std::uint64_t{1} << (first + below(std::bit_width(most) - first + 1));
    const std::uint64_t low = std::max(least, top / 2);
    return low + below(std::min(most, top - 1) - low + 1);
  }

  duration spread(duration least, duration most) noexcept {
    return duration(spread(static_cast<std::uint64_t>(least.count()),
                           static_cast<std::uint64_t>(most.count())));
  }

  priority urgency() noexcept {
    return one_in(2) ? priority::normal : static_cast<priority>(below(3));
  }

 private:
  std::uint64_t state_;
};

/// How often each thing of note has happened, over all seeds.
using tally = std::map<std::string, std::uint64_t, std::less<>>;

/// Counts the heap that the engines hold. main.cpp's `operator new` keeps it.
struct heap {
  static inline bool charging = false;
  static inline std::size_t held = 0;

  /// Sets, until it is destroyed, whether allocations count as an engine's.
  class charge : immovable {
   public:
    explicit charge(bool engine) : before_(std::exchange(charging, engine)) {}
    ~charge() { charging = before_; }

   private:
    bool before_;
  };
};

/// The clock, the event queue, the random numbers and the checks of one run.
class stage : immovable {
 public:
  stage(std::uint64_t seed, tally& counts, bool tracing)
      : rng(seed),
        features(seed % 8 == 7 ? 0 : feature::all),
        counts_(&counts),
        tracing_(tracing) {}

  void at(time_point when, std::function<void()> event) {
    const heap::charge ours(false);
    events_.push_back({std::max(when, now), ++serials_, std::move(event)});
    std::push_heap(events_.begin(), events_.end(), later);
  }

  void after(duration delay, std::function<void()> event) { at(now + delay, std::move(event)); }

  /// Runs events until `done()`, which must come within `limit`.
  template <class Done>
  void run_until(Done done, duration limit, std::string_view what) {
    const time_point deadline = now + limit;
    for (std::uint64_t events = 0; !done(); ++events) {
      check(!events_.empty() && events_.front().when <= deadline, "hang: ", what);
      check(events < 2'000'000, "livelock: ", what);
      std::pop_heap(events_.begin(), events_.end(), later);
      const entry next = std::move(events_.back());
      events_.pop_back();
      now = next.when;
      next.event();
    }
  }

  void run_for(duration time) {
    bool over = false;
    after(time, [&over] { over = true; });
    run_until([&] { return over; }, time, "time passes");
  }

  /// The engine's calls are noexcept, so a failure cannot unwind. It aborts, as the engine's own
  /// assertions do.
  template <class... Parts>
  void check(bool holds, const Parts&... complaint) const {
    if (holds) [[likely]]
      return;
    std::printf("FAILED at %.6f s: %s\n", to_seconds(now - start_time),
                concat(complaint...).c_str());
    std::abort();
  }

  template <class... Parts>
  void trace(const Parts&... parts) const {
    if (tracing_)
      std::printf("%10.6f %s\n", to_seconds(now - start_time), concat(parts...).c_str());
  }

  void count(std::string_view what) {
    const heap::charge ours(false);
    const auto found = counts_->find(what);
    ++(found != counts_->end() ? found->second : (*counts_)[std::string(what)]);
  }

  static constexpr time_point start_time = time_point() + 1h;

  random_source rng;
  /// One seed in eight runs as against the first release.
  std::uint64_t features;
  time_point now = start_time;
  bool injecting_faults = true;
  /// Whether all lanes are pipes and the only faults are hosts that are away, which cost no lane.
  bool cables_are_sound = false;
  /// Whether anything has happened that allows the channel to end.
  bool may_end = false;

 private:
  struct entry {
    time_point when;
    std::uint64_t serial;
    std::function<void()> event;
  };

  static bool later(const entry& left, const entry& right) noexcept {
    return left.when != right.when ? left.when > right.when : left.serial > right.serial;
  }

  std::vector<entry> events_;
  std::uint64_t serials_ = 0;
  tally* counts_;
  bool tracing_;
};

}  // namespace sim
