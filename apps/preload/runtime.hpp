// The process's shared context, and the sockets that it carries.
#pragma once

#include <pthread.h>
#include <sys/eventfd.h>

#include <atomic>
#include <concepts>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <variant>

#include "../common/engine_options.hpp"
#include "../common/exec_settings.hpp"
#include "dialer.hpp"
#include "epoll_registry.hpp"
#include "listening_socket.hpp"

namespace preload {

/// Read when the library loads, since a program may change its environment.
struct settings {
  static const settings& get() {
    static const settings* const only = [] {
      const char* ports = std::getenv(exec_settings::ports_variable);
      const char* key = std::getenv(exec_settings::key_variable);
      return new settings{
          exec_settings::port_list(ports != nullptr ? ports : exec_settings::default_ports),
          key != nullptr ? key : "", std::getenv(exec_settings::no_key_variable) != nullptr};
    }();
    return *only;
  }

  exec_settings::port_list ports;
  std::string key_file;
  bool no_key;
};

/// It is made for the first carried socket, and never destroyed: other threads may use it while the
/// process exits. Unless they say otherwise, the members after `locked` are for use inside it.
class runtime {
 public:
  static runtime& get() {
    if (runtime* known = existing()) return *known;
    const std::lock_guard lock(creation_);
    if (existing() == nullptr) instance_.store(new runtime, std::memory_order_release);
    return *existing();
  }

  static runtime* existing() noexcept { return instance_.load(std::memory_order_acquire); }

  /// In a forked child, which has none of the runtime's threads and may make a runtime of its own.
  static void abandon() noexcept {
    instance_ = nullptr;
    new (&creation_) std::mutex;
  }

  ur::context& context() noexcept { return ctx_; }
  network& net() noexcept { return net_; }
  epoll_registry& epolls() noexcept { return epolls_; }

  /// Calls `function` on this thread, under the context's lock.
  template <std::invocable Function>
  std::invoke_result_t<Function> locked(Function function) {
    return ctx_.run(invoke(function));
  }

  /// Null unless `descriptor` is carried, and is a `Socket`.
  template <std::derived_from<carried_socket> Socket = carried_socket>
  std::shared_ptr<Socket> find(int descriptor) const {
    const auto found = sockets_.find(descriptor);
    return found == sockets_.end() ? nullptr : std::dynamic_pointer_cast<Socket>(found->second);
  }

  void add(int descriptor, const std::shared_ptr<carried_socket>& socket) {
    // An entry is left over if the C library has closed its descriptor internally.
    if (auto stale = remove(descriptor, /*reset=*/false)) stale_.push_back(std::move(stale));
    marks::set(descriptor, mark::carried);
    sockets_.emplace(descriptor, socket);
    ++descriptor_counts_[socket.get()];
  }

  /// If that was the socket's last descriptor, this closes the socket and returns it.
  std::shared_ptr<carried_socket> remove(int descriptor, bool reset) {
    std::shared_ptr<carried_socket> socket = find(descriptor);
    if (!socket || !unlist(descriptor)) return nullptr;
    epolls_.remove(*socket, /*hand_back=*/false);
    socket->close(reset);
    return socket;
  }

  std::shared_ptr<connection> connect(int descriptor, const endpoint& target) {
    const auto caller = std::make_shared<connection>(net_.pool, placeholder::family_of(descriptor),
                                                     placeholder::reserve_port(descriptor), target);
    placeholder::set_label(descriptor, true);
    add(descriptor, caller);
    epolls_.adopt(descriptor, caller);
    dialer_.connect(caller);
    return caller;
  }

  /// Leaves the descriptors of a connection that never opened to the kernel.
  void release(connection& unopened) {
    epolls_.remove(unopened, /*hand_back=*/true);
    unopened.release();
    for (const int descriptor : descriptors_of(unopened)) {
      placeholder::set_label(descriptor, false);
      unlist(descriptor);
    }
  }

  /// What `socket` holds back leaves when the loop next runs: when the program waits for anything,
  /// or else on the standby thread.
  void flush_soon(const std::shared_ptr<connection>& socket) {
    if (!socket->needs_flush() || net_.tasks == nullptr) return;
    unflushed_.insert(socket);
    if (!std::exchange(flush_is_scheduled_, true)) net_.tasks->spawn(flush_on_next_pass());
  }

  void flush() {
    for (const std::shared_ptr<connection>& socket : std::exchange(unflushed_, {})) socket->flush();
  }

  /// Closes every socket as the end of a process does, and waits for at most `limit` until the
  /// peers have what was sent. The standby thread does the work, so a signal handler may call this.
  void finish(std::chrono::milliseconds limit) noexcept {
    set_exiting(true);
    if (::eventfd_write(exit_request_.get(), 1) != 0) return remark("cannot close the connections");
    const auto deadline = std::chrono::steady_clock::now() + limit;
    pollfd done{exit_answer_.get(), POLLIN, 0};
    while (ORIGINAL(poll)(&done, 1, /*milliseconds=*/100) <= 0) {
      if (std::chrono::steady_clock::now() < deadline) continue;
      return remark("leaving before a peer has all that was sent");
    }
  }

  /// Other threads' calls do not return while this thread is exiting. It takes no lock.
  void set_exiting(bool is_exiting) noexcept {
    exiting_thread_ = is_exiting ? ::pthread_self() : pthread_t{};
  }

  /// Whether another thread has begun to end the process. It takes no lock.
  bool is_exiting_elsewhere() const noexcept {
    const pthread_t thread = exiting_thread_;
    return thread != pthread_t{} && ::pthread_equal(thread, ::pthread_self()) == 0;
  }

 private:
  runtime() : tasks_(ctx_.start(keep_tasks())) {}

  static ur::context_options context_options() {
    ur::context_options options;
    options.shared = true;
    return options;
  }

  static ur::channel_options channel_options() {
    ur::channel_options options = engine_options(/*no_key=*/true);
    const std::string& key_file = settings::get().key_file;
    if (!key_file.empty()) options.authenticator = ur::auth::load_key(key_file);
    return options;
  }

  template <class Function>
  static ur::task<std::invoke_result_t<Function>> invoke(Function& function) {
    co_return function();
  }

  ur::task<> keep_tasks() {
    auto offer_scope = [this](ur::scope& tasks) -> ur::task<> {
      net_.tasks = &tasks;
      const ur::result<> asked = co_await ur::attempt(ctx_.readable(exit_request_.get()));
      net_.tasks = nullptr;
      asked.value();
      for (const auto& [descriptor, socket] : sockets_) {
        socket->close(placeholder::resets_on_close(descriptor));
      }
      for (session* each : net_.sessions) each->finish();
      while (!net_.sessions.empty()) co_await ctx_.sleep(std::chrono::microseconds(200));
      tasks.request_stop();
      answer_exit();
    };
    try {
      co_await ur::with_scope(offer_scope);
    } catch (const std::exception& failure) {
      remark(std::string("no more connections can be carried: ") + failure.what());
      answer_exit();
    }
  }

  void answer_exit() { check(::eventfd_write(exit_answer_.get(), 1), "eventfd_write"); }

  ur::task<> flush_on_next_pass() {
    co_await ctx_.sleep(std::chrono::seconds(0));
    flush_is_scheduled_ = false;
    flush();
  }

  std::vector<int> descriptors_of(const carried_socket& socket) const {
    std::vector<int> found;
    for (const auto& [descriptor, each] : sockets_) {
      if (each.get() == &socket) found.push_back(descriptor);
    }
    return found;
  }

  /// Says whether that was the socket's last descriptor.
  bool unlist(int descriptor) {
    const auto count = descriptor_counts_.find(sockets_.at(descriptor).get());
    if (marks::hint(descriptor) == mark::carried) marks::clear(descriptor);
    sockets_.erase(descriptor);
    if (--count->second > 0) return false;
    descriptor_counts_.erase(count);
    return true;
  }

  /// Starts the kernel's own `connect`, and does not wait for it.
  void use_tcp(connection& caller) {
    const int descriptor = descriptors_of(caller).at(0);
    const int flags = placeholder::flags_of(descriptor);
    const endpoint::socket_address target = caller.remote.for_family(caller.family);
    const bool blocks = (flags & O_NONBLOCK) == 0;
    if (blocks) placeholder::set_flags(descriptor, flags | O_NONBLOCK);
    const int error = ORIGINAL(connect)(descriptor, target.get(), target.size) == 0 ? 0 : errno;
    if (blocks) placeholder::set_flags(descriptor, flags);
    if (error == 0 || error == EINPROGRESS) return release(caller);
    caller.end(error);
  }

  static constinit inline std::atomic<runtime*> instance_ = nullptr;
  static constinit inline std::mutex creation_;

  ur::context ctx_{context_options()};
  network net_{ctx_, streams::frame_pool(ctx_), channel_options()};
  dialer dialer_{net_, std::bind_front(&runtime::use_tcp, this)};
  epoll_registry epolls_;
  std::map<int, std::shared_ptr<carried_socket>> sockets_;
  std::map<const carried_socket*, int> descriptor_counts_;
  std::vector<std::shared_ptr<carried_socket>> stale_;  // They cannot be awaited under the lock.
  std::set<std::shared_ptr<connection>> unflushed_;
  bool flush_is_scheduled_ = false;
  own_descriptor exit_request_{::eventfd(0, EFD_CLOEXEC), "eventfd"};
  own_descriptor exit_answer_{::eventfd(0, EFD_CLOEXEC), "eventfd"};
  std::atomic<pthread_t> exiting_thread_{};
  ur::task_handle<> tasks_;
};

}  // namespace preload
