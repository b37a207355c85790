// One call of the program's on a carried socket, and how it waits.
//
// A signal handler may use the same sockets, or never return, and a thread may be cancelled. So
// both are held off for the length of a call, except while it sleeps in the kernel, holding
// nothing.
#pragma once

#include <pthread.h>
#include <sys/eventfd.h>

#include <chrono>
#include <csignal>
#include <limits>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "runtime.hpp"

namespace preload {

using clock = std::chrono::steady_clock;
using seconds = std::chrono::duration<double>;
inline constexpr clock::time_point never = clock::time_point::max();

/// A time that is too long to add to the clock is no limit.
inline clock::time_point deadline_after(seconds time) {
  if (time > std::chrono::years(100)) return never;
  return clock::now() + std::chrono::ceil<clock::duration>(time);
}

/// Nothing, if `timeout` is malformed.
inline std::optional<clock::time_point> deadline_of(const timespec* timeout) {
  if (timeout == nullptr) return never;
  if (timeout->tv_sec < 0 || timeout->tv_nsec < 0 || timeout->tv_nsec >= std::nano::den) return {};
  return deadline_after(seconds(timeout->tv_sec) + std::chrono::nanoseconds(timeout->tv_nsec));
}

inline timespec from_milliseconds(int count) noexcept {
  return {.tv_sec = count / 1000, .tv_nsec = count % 1000 * 1'000'000L};
}

inline timespec time_until(clock::time_point deadline) {
  const std::chrono::nanoseconds left = std::max(deadline - clock::now(), clock::duration::zero());
  return {.tv_sec = left.count() / std::nano::den, .tv_nsec = left.count() % std::nano::den};
}

struct interest {
  std::shared_ptr<carried_socket> socket;
  int events;
};

struct wait_request {
  std::span<const interest> sockets{};
  std::span<const pollfd> others{};  ///< The kernel's descriptors, of which none was ready.
  clock::time_point deadline = never;
  /// Whether the wait goes on after a handler with SA_RESTART. It then has only `sockets`.
  bool restarts = false;
  const sigset_t* mask = nullptr;  ///< As for `ppoll`.
};

enum class wait_result : std::uint8_t { woken, timed_out, interrupted };

class call {
 public:
  call() noexcept { hold_interruptions(); }
  call(const call&) = delete;
  ~call() { allow_interruptions(&program_mask_); }

  template <std::invocable<runtime&> Function>
  auto locked(Function function) {
    runtime& shared = runtime::get();
    return shared.locked([&] { return function(shared); });
  }

  /// For a call that found nothing and will not wait: sends what was held back, and takes input.
  void make_progress() { runtime::get().context().poll(); }

  /// It may return `woken` when nothing is ready.
  wait_result wait(const wait_request& request) {
    const sigset_t* mask = request.mask != nullptr ? request.mask : &program_mask_;
    const clock::time_point now = clock::now();
    if (now >= request.deadline) return wait_result::timed_out;
    if (held_since_ == never) held_since_ = now;
    const bool is_due = request.mask != nullptr || now - held_since_ > longest_hold;
    if (is_due && !request.restarts && takes_signal(mask)) return wait_result::interrupted;
    try {
      const clock::duration limit = std::min<clock::duration>(longest_hold, request.deadline - now);
      return drive(request, limit) ? wait_result::woken : sleep(request, mask);
    } catch (const std::system_error& failure) {
      // TCP needs no descriptor to wait, so having none left is no reason to fail.
      if (failure.code() != std::errc::too_many_files_open) throw;
      if (!request.restarts) return nap(mask) ? wait_result::interrupted : wait_result::woken;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      if (has_interrupting_signal()) return wait_result::interrupted;
      takes_signal(mask);
      return wait_result::woken;
    }
  }

  /// Runs the handlers of signals that are pending, and says whether there were any.
  bool takes_signal(const sigset_t* mask) { return pause({}, mask); }

  /// The same, and if there are none it waits a little.
  bool nap(const sigset_t* mask = nullptr) {
    return pause(from_milliseconds(1), mask != nullptr ? mask : &program_mask_);
  }

 private:
  /// For this long a waiting thread runs the loop itself. Then it leaves that to the standby
  /// thread.
  static constexpr std::chrono::milliseconds longest_hold{10};

  /// It is on the heap, so that it stays valid if a handler leaves by `longjmp`.
  struct sleeper {
    own_descriptor signal{::eventfd(0, EFD_CLOEXEC), "eventfd"};
    std::list<subscription> subscriptions;
  };

  void hold_interruptions() noexcept {
    sigset_t all;
    ::sigfillset(&all);
    // These cannot fail with valid arguments.
    ::pthread_sigmask(SIG_SETMASK, &all, &program_mask_);
    ::pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state_);
  }

  void allow_interruptions(const sigset_t* mask) const {
    ::pthread_setcancelstate(cancel_state_, nullptr);
    if (mask != nullptr) ::pthread_sigmask(SIG_SETMASK, mask, nullptr);
  }

  bool pause(const timespec& time, const sigset_t* mask) {
    held_since_ = clock::now();
    return ORIGINAL(ppoll)(nullptr, 0, &time, mask) < 0;
  }

  /// An epoll that is readable when one of `entries` is ready.
  static own_descriptor gather(std::span<const pollfd> entries) {
    std::map<int, std::uint32_t> events;
    for (const pollfd& each : entries) events[each.fd] |= static_cast<std::uint16_t>(each.events);
    own_descriptor epoll(::epoll_create1(EPOLL_CLOEXEC), "epoll_create1");
    for (const auto& [descriptor, wanted] : events) {
      epoll_event event{.events = wanted, .data{}};
      const int result = ORIGINAL(epoll_ctl)(epoll.get(), EPOLL_CTL_ADD, descriptor, &event);
      if (errno != EPERM) check(result, "epoll_ctl");  // A regular file's readiness never changes.
    }
    return epoll;
  }

  /// Runs the loop on this thread. False if `limit` passes first.
  static bool drive(const wait_request& request, clock::duration limit) {
    int other = -1;
    std::optional<own_descriptor> gathered;
    if (request.others.size() == 1 && request.others[0].events == POLLIN) {
      other = request.others[0].fd;
    } else if (!request.others.empty()) {
      other = gathered.emplace(gather(request.others)).get();
    }
    ur::task_handle<> driving =
        runtime::get().context().start(await_in_loop(request.sockets, other));
    if (!driving.wait_for(limit)) return false;
    driving.get();
    return true;
  }

  static ur::task<> await_in_loop(std::span<const interest> sockets, int other) {
    runtime& shared = runtime::get();
    shared.flush();
    ur::task_queue<std::monostate> woken(1);
    std::list<subscription> subscriptions;
    for (const interest& each : sockets) {
      subscriptions.emplace_back(each.socket, each.events, [&woken] { woken.close(); });
    }
    if (other < 0) {
      co_await woken.pop();
    } else {
      co_await ur::when_any(woken.pop(), shared.context().readable(other));
    }
  }

  wait_result sleep(const wait_request& request, const sigset_t* mask) {
    const auto unsubscribe = [this](sleeper* done) { locked([done](runtime&) { delete done; }); };
    const std::unique_ptr<sleeper, decltype(unsubscribe)> asleep(new sleeper, unsubscribe);
    const int signal = asleep->signal.get();
    locked([&](runtime&) {
      for (const interest& each : request.sockets) {
        asleep->subscriptions.emplace_back(each.socket, each.events, [signal] {
          check(::eventfd_write(signal, 1), "eventfd_write");
        });
      }
    });
    held_since_ = never;
    const int count =
        request.restarts ? sleep_in_read(signal) : sleep_in_poll(signal, request, mask);
    if (count == -EINTR) return wait_result::interrupted;
    if (count < 0) throw std::system_error(-count, std::system_category(), "cannot wait");
    return count == 0 ? wait_result::timed_out : wait_result::woken;
  }

  /// Lets signals or cancellation in while it lives, which cancellation ends by unwinding.
  class opening {
   public:
    opening(call& owner, const sigset_t* mask) : owner_(&owner) { owner.allow_interruptions(mask); }
    opening(const opening&) = delete;

    ~opening() {
      const sigset_t kept = owner_->program_mask_;
      owner_->hold_interruptions();
      owner_->program_mask_ = kept;
    }

   private:
    call* owner_;
  };

  /// The kernel restarts `read` after a handler exactly when it would restart `recv`.
  int sleep_in_read(int signal) {
    if (has_interrupting_signal()) return -EINTR;
    const opening interruptible(*this, &program_mask_);
    eventfd_t count = 0;
    return ORIGINAL(read)(signal, &count, sizeof count) < 0 ? -errno : 1;
  }

  int sleep_in_poll(int signal, const wait_request& request, const sigset_t* mask) {
    std::vector<pollfd> watched(request.others.begin(), request.others.end());
    watched.push_back({signal, POLLIN, 0});
    const timespec left = time_until(request.deadline);
    const opening interruptible(*this, nullptr);
    const int count = ORIGINAL(ppoll)(watched.data(), watched.size(),
                                      request.deadline == never ? nullptr : &left, mask);
    return count < 0 ? -errno : count;
  }

  /// Whether a signal came during this call whose handler would have interrupted it.
  bool has_interrupting_signal() const {
    sigset_t pending;
    check(::sigpending(&pending), "sigpending");
    for (int number = 1; number < NSIG; ++number) {
      if (::sigismember(&pending, number) != 1 || ::sigismember(&program_mask_, number) == 1)
        continue;
      struct sigaction action{};
      check(::sigaction(number, nullptr, &action), "sigaction");
      const bool has_handler = action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
      if (has_handler && (action.sa_flags & SA_RESTART) == 0) return true;
    }
    return false;
  }

  sigset_t program_mask_{};
  int cancel_state_ = PTHREAD_CANCEL_ENABLE;
  clock::time_point held_since_ = never;
};

/// The waits of one call on one socket, as its O_NONBLOCK and its timeout option allow.
class socket_wait {
 public:
  /// `option` is SO_RCVTIMEO or SO_SNDTIMEO.
  socket_wait(call& current, int descriptor, int option, bool may_block = true) noexcept
      : call_(&current), descriptor_(descriptor), option_(option), may_block_(may_block) {}

  /// Reads the socket's flags and timeout, which `until` otherwise does when it first needs them.
  bool may_block() {
    if (std::exchange(has_options_, true) || !may_block_) return may_block_;
    may_block_ = placeholder::blocks(descriptor_);
    const std::chrono::microseconds limit = placeholder::timeout_of(descriptor_, option_);
    if (limit.count() > 0) deadline_ = deadline_after(limit);
    return may_block_;
  }

  /// Returns zero if the caller should try again, and otherwise EAGAIN or EINTR.
  int until(const interest& wanted, bool has_moved_bytes = false) {
    if (!may_block()) {
      if (std::exchange(has_polled_, true)) return EAGAIN;
      return call_->make_progress(), 0;
    }
    const wait_result result = call_->wait({.sockets = {&wanted, 1},
                                            .deadline = deadline_,
                                            .restarts = deadline_ == never && !has_moved_bytes});
    if (result == wait_result::woken) return 0;
    return result == wait_result::timed_out ? EAGAIN : EINTR;
  }

 private:
  call* call_;
  int descriptor_;
  int option_;
  bool may_block_;
  bool has_options_ = false;
  bool has_polled_ = false;
  clock::time_point deadline_ = never;
};

/// What the body of a call returns, in place of a count or a negated error number, to leave the
/// call to the kernel.
inline constexpr ssize_t not_carried = std::numeric_limits<ssize_t>::min();

/// Runs `body` as a call, and gives its result in the C library's way.
template <std::invocable<call&> Body, std::invocable Original>
std::invoke_result_t<Original> make_call(Body body, Original original) {
  const int saved = errno;
  ssize_t result = 0;
  {
    call current;
    try {
      result = body(current);
    } catch (const std::system_error& failure) {
      remark(failure.what());
      result = failure.code().category() == std::system_category() ? -failure.code().value() : -EIO;
    } catch (const std::exception& failure) {
      remark(failure.what());
      result = -EIO;
    }
    // On TCP the thread would vanish with its process, and never see its sockets close.
    while (runtime::existing() != nullptr && runtime::existing()->is_exiting_elsewhere())
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  errno = saved;
  if (result == not_carried) return original();
  return result < 0 ? fail(static_cast<int>(-result))
                    : static_cast<std::invoke_result_t<Original>>(result);
}

inline int refuse_inherited() noexcept {
  remark_once(
      "a carried socket cannot be used after fork or exec. Open it in the process that uses it, or "
      "leave its port out of --ports");
  return fail(EOPNOTSUPP);
}

/// The same if `descriptor` is a carried socket. Any other goes straight to `original`.
template <std::invocable<call&> Body, std::invocable Original>
std::invoke_result_t<Original> on_socket(int descriptor, Body body, Original original) {
  const mark what = marks::of_socket(descriptor);
  if (what == mark::none) return original();
  return what == mark::inherited ? refuse_inherited() : make_call(body, original);
}

}  // namespace preload
