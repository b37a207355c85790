#pragma once

// Listening at a host name from a call that cannot be awaited, without holding up the loop.

#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <vector>

#include <usbrdma/core/detail/functional.hpp>
#include <usbrdma/core/log.hpp>
#include <usbrdma/io/detail/net/address.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Resolves names in the blocking pool, and then has its owner open the sockets.
class deferred_listen {
 public:
  /// Opens the sockets, given the first address of each name.
  using opener = std::function<void(const std::vector<socket_address>&)>;

  /// Calls `open` and returns null, unless the loop is running and the resolver is slow. Then
  /// `open` is called later, and errors come from `finish` in place of this call. A caller outside
  /// the loop must not hold its lock, or the resolver would stop a shared loop.
  static std::shared_ptr<deferred_listen> start(event_loop& loop, std::vector<host_and_port> names,
                                                opener open) {
    const auto is_numeric = [](const host_and_port& name) { return !look_up(name, true).empty(); };
    if (!loop.running() || std::ranges::all_of(names, is_numeric)) {
      const std::vector<socket_address> found = first_addresses(names);
      const loop_guard guard(loop.lock());
      open(found);
      return nullptr;
    }
    auto call = std::make_shared<deferred_listen>(std::move(names), std::move(open));
    offloaded_call<>::start(
        loop, [call]() noexcept { call->look_up_names(); }, [call] { call->settle(); });
    {
      std::unique_lock lock(call->mutex_);
      if (!call->answered_.wait_for(lock, quick_answer, [&] { return call->has_answer_; })) {
        return call;
      }
    }
    call->finish();
    return nullptr;
  }

  deferred_listen(std::vector<host_and_port> names, opener open)
      : names_(std::move(names)), open_(std::move(open)) {}

  /// Returns when the sockets are open, and blocks for that. Throws if they cannot be opened.
  void finish() {
    settle();
    if (failure_) std::rethrow_exception(failure_);
  }

  /// `finish` without blocking.
  static task<> await_finish(std::shared_ptr<deferred_listen> self) {
    while (self->open_) co_await self->settled_.wait("accept");
    if (self->abandoned_) throw cancellation("accept");
    self->finish();
  }

  /// Called when the owner closes. If the sockets have not been opened yet, they never will be.
  void abandon() noexcept {
    abandoned_ = open_ != nullptr;
    open_ = nullptr;
    settled_.notify_all();
  }

 private:
  /// How long `start` blocks the loop: long enough for /etc/hosts and a name server nearby, and too
  /// short for any lane to become suspect.
  static constexpr duration quick_answer = std::chrono::milliseconds(15);

  /// Debian and Ubuntu also give a machine's own name a loopback address, 127.0.1.1.
  static bool is_meant_as_loopback(const host_and_port& name) {
    return name.host.find("localhost") != std::string::npos || name.host == "ip6-loopback" ||
           !look_up(name, true).empty();
  }

  static std::vector<socket_address> first_addresses(const std::vector<host_and_port>& names) {
    std::vector<socket_address> found;
    for (const host_and_port& name : names) {
      found.push_back(look_up(name).front());
      if (!found.back().is_loopback() || is_meant_as_loopback(name)) continue;
      // Listening more widely than the name says could expose a service that has no key.
      announce("listening at ", quote(name.host),
               " serves only this machine, because the name is the loopback address ",
               found.back().host_text(),
               " here. For other machines, listen at 0.0.0.0 or at the address of an interface");
    }
    return found;
  }

  void look_up_names() noexcept {
    try {
      found_ = first_addresses(names_);
    } catch (...) {
      lookup_failure_ = std::current_exception();
    }
    const std::lock_guard lock(mutex_);
    has_answer_ = true;
    answered_.notify_all();
  }

  void settle() noexcept {
    const opener open = std::exchange(open_, nullptr);
    if (!open) return;
    {
      std::unique_lock lock(mutex_);
      answered_.wait(lock, [this] { return has_answer_; });
    }
    try {
      if (lookup_failure_) std::rethrow_exception(lookup_failure_);
      open(found_);
    } catch (...) {
      failure_ = std::current_exception();
    }
    settled_.notify_all();
  }

  std::vector<host_and_port> names_;

  std::mutex mutex_;
  std::condition_variable answered_;
  bool has_answer_ = false;  // Set when the blocking pool has written the next two members.
  std::vector<socket_address> found_;
  std::exception_ptr lookup_failure_;

  opener open_;  // Empty once it has been called or abandoned.
  bool abandoned_ = false;
  std::exception_ptr failure_;
  signal settled_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
