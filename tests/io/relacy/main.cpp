// Model-checks the queues, and the hand-over of a shared loop, with Relacy. It is a program of its
// own, without doctest, because Relacy replaces the global allocator and runs threads as fibers,
// which sanitizers do not follow.
//
// usage: relacy [EFFORT]     An EFFORT above 1 multiplies the random schedules and searches
// further.

#include "handover_cases.hpp"
#include "ring_cases.hpp"
#include "waiting_cases.hpp"

// Relacy replaces only the forms without a size.
void operator delete(void* block, std::size_t /*size*/) noexcept { operator delete(block); }

namespace {

using model::flaw;

int failures = 0;
rl::iteration_t random_schedules = 5'000;

/// Relacy seeds each random schedule with its number, so every run is the same.
template <class Case>
bool holds(const char* name, rl::scheduler_type_e search, unsigned preemptions) {
  std::ostringstream log;
  log.str(std::string(1 << 20, ' '));  // Growing later would use Relacy's allocator.
  rl::test_params params;
  params.output_stream = params.progress_stream = &log;
  params.search_type = search;
  params.context_bound = preemptions;
  params.iteration_count = random_schedules;
  params.execution_depth_limit = 20'000;
  const bool held = rl::simulate<Case>(params);
  std::printf("%-70s %-24s %8llu schedules: %s\n", name, rl::format(search),
              static_cast<unsigned long long>(params.stop_iteration),
              rl::test_result_str(params.test_result));
  if (!held && model::planted == flaw::none) {
    std::puts(log.str().substr(0, static_cast<std::size_t>(log.tellp())).c_str());
  }
  return held;
}

/// Checks random schedules, then every schedule with up to `preemptions` preemptions.
template <class Case>
void prove(const char* name, unsigned preemptions = 0) {
  if (!holds<Case>(name, rl::sched_random, 0)) ++failures;
  if (preemptions != 0 && !holds<Case>(name, rl::sched_bound, preemptions)) ++failures;
}

template <class Case>
void refute(const char* name, flaw defect) {
  model::planted = defect;
  if (holds<Case>(name, rl::sched_random, 0)) ++failures;
  model::planted = flaw::none;
}

}  // namespace

int main(int argc, char** argv) {
  using namespace model;
  const int effort = argc == 2 ? std::atoi(argv[1]) : 1;
  if (argc > 2 || effort <= 0) {
    std::fputs("usage: relacy [EFFORT]\n", stderr);
    return 2;
  }
  random_schedules *= effort;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);

  std::puts("These must hold:");
  prove<transfer<1, 1, 1, 3>>("one slot is reused", 1);
  prove<transfer<2, 2, 1, 2>>("two producers wrap round");
  prove<transfer<2, 1, 2, 4>>("two consumers wrap round");
  prove<transfer<3, 2, 2, 3>>("four threads share a ring whose size is no power of two");
  prove<batches>("batches are cut and wrapped");
  prove<never_falsely_empty>("a queue with an item is never reported empty");
  prove<never_falsely_full>("a queue with room is never reported full");
  prove<sleep_and_wake<1, 1, false>>("a sleeper is always woken", effort > 1 ? 1 : 0);
  prove<sleep_and_wake<2, 2, false>>("four sleepers are always woken");
  prove<sleep_and_wake<2, 1, true>>("sleepers of different priorities are always woken");
  prove<close_races>("a close loses nothing and wakes everyone");
  prove<cancel_races_with_pop>("a cancelled pop loses nothing");
  prove<cancel_races_with_push>("a cancelled push doubles nothing");
  prove<two_waiters>("two threads that wait on one loop both get their results",
                     effort > 1 ? 1 : 0);
  prove<computing_caller<1>>("the standby thread ends a task that nobody waits for", 2);
  prove<computing_caller<2>>("the standby thread takes the loop back after a waiter",
                             effort > 1 ? 1 : 0);
  prove<cancelled_waiters>("a cancellation wakes every waiter");

  std::puts("These must fail:");
  refute<transfer<1, 1, 1, 3>>("a slot is finished without release", flaw::relaxed_stores);
  refute<transfer<1, 1, 1, 3>>("a mark is read without acquire", flaw::relaxed_loads);
  refute<transfer<2, 1, 2, 4>>("progress is passed on without release", flaw::relaxed_updates);
  refute<transfer<2, 2, 1, 2>>("a claim is not atomic", flaw::split_updates);
  refute<never_falsely_empty>("an unfinished slot counts as empty", flaw::busy_is_empty);
  refute<sleep_and_wake<1, 1, false>>("flag and slot have no total order", flaw::no_total_order);
  refute<two_waiters>("the sleeper is not interrupted", flaw::no_interrupt);
  refute<two_waiters>("a parked waiter is not woken", flaw::no_unparking);
  refute<computing_caller<1>>("the standby thread has no alarm", flaw::no_alarm);

  std::printf("%d unexpected outcomes\n", failures);
  return failures == 0 ? 0 : 1;
}
