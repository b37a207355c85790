// What becomes of carried sockets when a process starts, forks and ends.
#pragma once

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <filesystem>

#include "call.hpp"

namespace preload {

class process {
 public:
  static void on_load() {
    owner_ = ::getpid();
    settings::get();
    mark_inherited_sockets();
    errno = ::pthread_atfork(connection::note_fork, nullptr, in_forked_child);
    check(-errno, "pthread_atfork");
    // This is registered before anything of the program's, so it runs after all of that.
    if (::on_exit([](int, void*) { at_exit(); }, nullptr) != 0) throw std::bad_alloc();
    if (std::at_quick_exit(before_quick_exit) != 0) throw std::bad_alloc();
  }

  /// False in a child of `vfork`, which shares our memory but has descriptors of its own.
  static bool owns_marks() noexcept { return owner_ == 0 || ::getpid() == owner_; }

  static void note_stream() noexcept { has_streams_ = true; }

  // No kernel will send what is left once the program has gone. So these wait until the peers'
  // libraries have it, which does not need the peers' programs to read.

  /// For `_exit`, whose callers expect it to be prompt.
  static void before_quick_exit() noexcept { finish(std::chrono::seconds(10)); }

  /// `execve` may fail, so this closes nothing.
  static void before_execve() noexcept {
    if (runtime::existing() == nullptr || !owns_marks()) return;
    const auto body = [](call& current) {
      current.locked([](runtime& shared) {
        shared.set_exiting(true);
        for (session* each : shared.net().sessions) each->deliver();
      });
      const auto is_delivering = [](runtime& shared) {
        return std::ranges::any_of(shared.net().sessions, &session::is_delivering);
      };
      while (current.locked(is_delivering)) current.nap();
      return 0;
    };
    make_call(body, [] { return 0; });
    runtime::existing()->set_exiting(false);
  }

 private:
  static void at_exit() noexcept {
    // In glibc this only flushes, as `exit` is about to.
    if (has_streams_ && ::fcloseall() != 0) remark("a stream could not be flushed at exit");
    finish(std::chrono::years(1));  // The peer timeout bounds it.
  }

  static void finish(std::chrono::milliseconds limit) noexcept {
    if (runtime::existing() != nullptr && owns_marks()) runtime::existing()->finish(limit);
  }

  static void mark_inherited_sockets() {
    std::error_code no_proc;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", no_proc)) {
      const int descriptor = std::stoi(entry.path().filename());
      const std::optional<endpoint> local = endpoint::of(descriptor, ORIGINAL(getsockname));
      if (!local) continue;
      const bool is_listener =
          option_of(descriptor, SOL_SOCKET, SO_ACCEPTCONN) == 1 &&
          settings::get().ports.contains(static_cast<std::uint16_t>(local->port));
      if (!is_listener && !placeholder::has_label(descriptor)) continue;
      marks::set(descriptor, mark::inherited);
      // The C library's own reads and writes of these do not come through here.
      if (descriptor <= STDOUT_FILENO) refuse_inherited();
    }
  }

  static void in_forked_child() noexcept {
    owner_ = ::getpid();
    runtime::abandon();
    for (int descriptor = 0; descriptor < marks::end(); ++descriptor) {
      if (marks::of_socket(descriptor) != mark::none) {
        marks::set(descriptor, mark::inherited);
        continue;
      }
      if (marks::hint(descriptor) == mark::own) ORIGINAL(close)(descriptor);
      marks::clear(descriptor);
    }
  }

  static constinit inline pid_t owner_ = 0;
  static constinit inline std::atomic<bool> has_streams_ = false;
};

}  // namespace preload
