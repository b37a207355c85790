// Drives two real engines through faults that a seed chooses. docs/protocol.md says what it checks.
#include <malloc.h>
#include <unistd.h>

#include <csignal>
#include <new>
#include <random>

#include "protocol/sim/run.hpp"

namespace {

constexpr const char* usage =
    "usage: sim [COUNT [FIRST]]    Runs COUNT seeds (2000) from FIRST (chosen at random).\n"
    "       sim --trace SEED       Replays one seed, and tells what happens.\n"
    "USBRDMA_TEST_SEED stands in for FIRST.\n";

/// The events that a long run must cover. It fails if one never happened.
constexpr std::array must_happen{
    "absences longer than the peer timeout",
    "cancelled: close, fresh",
    "cancelled: flush, waiting",
    "cancelled: probe, posted",
    "cancelled: read, moving",
    "cancelled: recv, moving",
    "cancelled: recv, posted",
    "cancelled: send, copied",
    "cancelled: send, moving",
    "cancelled: send, parked",
    "cancelled: send, waiting",
    "cancelled: write, moving",
    "direct reads",
    "faults during a recovery",
    "frames lost and sent again",
    "hosts that compute between passes",
    "late writes fenced out",
    "late writes that landed",
    "link down: a cancelled transfer was stuck in it",
    "link down: a grant ended without the peer's consent",
    "link down: every lane is silent",
    "link down: it fell silent while another lane answered",
    "link down: the peer did not confirm a cancelled receive",
    "lists: read",
    "lists: recv",
    "lists: send",
    "lists: write",
    "notices",
    "processes stopped for half the peer timeout",
    "writes and reads that were denied",
};
constexpr std::uint64_t long_run = 2000;

std::array<char, 64> replay_hint;

extern "C" void print_replay_hint(int number) {
  const ssize_t ignored =
      ::write(STDOUT_FILENO, replay_hint.data(), std::strlen(replay_hint.data()));
  static_cast<void>(ignored);
  ::_exit(128 + number);
}

/// AddressSanitizer calls this before its report.
extern "C" [[maybe_unused]] void __asan_on_error() { std::puts(replay_hint.data()); }

std::uint64_t play(std::uint64_t seed, sim::tally& counts, bool tracing) {
  static_cast<void>(std::snprintf(replay_hint.data(), replay_hint.size(),
                                  "Replay it with: sim --trace %llu\n",
                                  static_cast<unsigned long long>(seed)));
  const std::uint64_t digest = sim::run(seed, counts, tracing).play();
  sim::ensure(sim::heap::held == 0, "memory: an engine frees all that it allocated");
  return digest;
}

bool play_many(std::uint64_t first, std::uint64_t count) {
  std::printf("USBRDMA_TEST_SEED=%llu\n", static_cast<unsigned long long>(first));
  sim::tally counts;
  for (std::uint64_t seed = first; seed != first + count; ++seed) {
    const std::uint64_t digest = play(seed, counts, false);
    sim::tally unused;
    if (seed % 64 == 0) sim::ensure(play(seed, unused, false) == digest, "a seed replays exactly");
  }
  for (const auto& [what, times] : counts)
    std::printf("%10llu %s\n", static_cast<unsigned long long>(times), what.c_str());
  bool thorough = true;
  for (const char* what : must_happen) {
    if (count < long_run || counts.contains(what)) continue;
    std::printf("FAILED: this never happened: %s\n", what);
    thorough = false;
  }
  if (thorough) std::printf("%llu seeds are clean\n", static_cast<unsigned long long>(count));
  return thorough;
}

/// In front of each allocation: its size if an engine made it, or else zero.
struct alignas(std::max_align_t) allocation_header {
  std::size_t charged;
};

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t size) {
  auto* tag = static_cast<allocation_header*>(std::malloc(sizeof(allocation_header) + size));
  if (tag == nullptr) throw std::bad_alloc();
  tag->charged = sim::heap::charging ? size : 0;
  sim::heap::held += tag->charged;
  return tag + 1;
}

[[gnu::noinline]] void operator delete(void* memory) noexcept {
  if (memory == nullptr) return;
  allocation_header* tag = static_cast<allocation_header*>(memory) - 1;
  sim::heap::held -= tag->charged;
  std::free(tag);
}

void* operator new[](std::size_t size) { return operator new(size); }
void operator delete[](void* memory) noexcept { operator delete(memory); }
void operator delete(void* memory, std::size_t /*size*/) noexcept { operator delete(memory); }
void operator delete[](void* memory, std::size_t /*size*/) noexcept { operator delete(memory); }

int main(int argc, char** argv) {
  const std::vector<std::string_view> words(argv + 1, argv + argc);
  const bool tracing = !words.empty() && words[0] == "--trace";
  const char* given = std::getenv("USBRDMA_TEST_SEED");
  const auto number = sim::parse_number<std::uint64_t>;
  std::optional<std::uint64_t> first = given != nullptr ? number(given) : std::random_device()();
  if (words.size() == 2) first = number(words[1]);
  const auto count = words.empty() || tracing ? long_run : number(words[0]);
  if (!first || !count || words.size() > 2) {
    static_cast<void>(std::fputs(usage, stderr));
    return 2;
  }

  // Or else most of the time goes on faulting in each engine's rings afresh.
  ::mallopt(M_MMAP_THRESHOLD, 32 << 20);
  ::mallopt(M_TRIM_THRESHOLD, 256 << 20);
  static_cast<void>(std::setvbuf(stdout, nullptr, _IOLBF, 0));
  for (const int fatal : {SIGABRT, SIGSEGV})
    static_cast<void>(std::signal(fatal, print_replay_hint));

  if (!tracing) return play_many(*first, *count) ? 0 : 1;
  sim::tally counts;
  play(*first, counts, true);
}
