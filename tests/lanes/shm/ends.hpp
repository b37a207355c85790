#pragma once

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <functional>
#include <string>

#include <usbrdma/core/when.hpp>
#include <usbrdma/lanes/shm/transport.hpp>

#include "support/test.hpp"

namespace shm_test {

namespace detail = ur::detail;
using detail::bytes;
using detail::const_bytes;

/// The two ends of a connection on which a handshake can run.
struct socket_pair {
  explicit socket_pair(ur::context& ctx) : socket_pair(ctx, sockets()) {}

  detail::record_socket connecting;
  detail::record_socket accepting;

 private:
  socket_pair(ur::context& ctx, std::array<int, 2> ends)
      : connecting(wrap(ctx, ends[0])), accepting(wrap(ctx, ends[1])) {}

  static std::array<int, 2> sockets() {
    std::array<int, 2> ends{};
    REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0);
    return ends;
  }

  static detail::shared_socket wrap(ur::context& ctx, int socket) {
    return std::make_shared<detail::pollable>(detail::loop_of(ctx), detail::descriptor(socket));
  }
};

inline std::tuple<detail::shm_connection, detail::shm_connection> run_handshake() {
  ur::context ctx;
  socket_pair control(ctx);
  return ctx.run(ur::when_all(detail::shm_transport::connect_handshake(control.connecting),
                              detail::shm_transport::accept_handshake(control.accepting)));
}

/// Never 0xff, which tests write over a buffer that has been taken back.
inline void fill_with_pattern(bytes buffer, std::uint64_t seed) {
  std::mt19937_64 random(seed);
  for (std::size_t at = 0; at < buffer.size(); at += 8) {
    const std::uint64_t word = random() & 0x7f7f7f7f7f7f7f7f;
    std::memcpy(&buffer[at], &word, std::min<std::size_t>(8, buffer.size() - at));
  }
}

inline bool same_bytes(const_bytes one, const_bytes other) {
  return one.size() == other.size() && std::memcmp(one.data(), other.data(), one.size()) == 0;
}

/// Has the system refuse the single copy to the calling thread, as a container's profile may.
inline void forbid_single_copy() {
  std::array<sock_filter, 4> rules{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{rules.size(), rules.data()};
  detail::check(::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "prctl");
  detail::check(::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), "seccomp");
}

/// One end of a lane, with a sink that stands in for the engine: it sends `unsent`, and fills
/// `inbox`.
class end final : public detail::lane_sink {
 public:
  end(ur::context& ctx, detail::shm_connection connection, std::size_t expected = 0)
      : inbox(expected),
        out(&connection.segment.pipe(connection.side)),
        in(&connection.segment.pipe(1 - connection.side)),
        lane(detail::loop_of(ctx), std::move(connection)),
        loop_(&detail::loop_of(ctx)) {
    lane.start(*this);
  }

  void send(const_bytes data) {
    unsent = data;
    writable();
  }

  /// Runs the loop, with no timer but the one that ends a hang.
  template <class Done>
  void run_until(Done done) {
    struct alarm final : detail::timer {
      void on_expiry() noexcept override { rang = true; }
      bool rang = false;
    } limit;
    loop_->timers().set(limit, detail::clock::now() + 60s);
    loop_->run([&] { return limit.rang || done(); });
    loop_->timers().clear(limit);
    CHECK_FALSE(limit.rang);
  }

  bool finished() const { return unsent.empty() && filled == inbox.size(); }

  const_bytes unsent;
  std::function<std::size_t()> next_cut = [] { return SIZE_MAX; };
  std::vector<std::byte> inbox;
  std::size_t filled = 0;
  std::size_t copied_once = 0;
  bool offers_landing = true;
  bool checks_stale_writes = false;
  std::string failure;
  ur::detail::lane_failure::kind cause{};
  detail::shm_pipe* out;
  detail::shm_pipe* in;
  detail::shm_lane lane;

 private:
  void receive(const_bytes data) noexcept override {
    detail::ensure(data.size() <= inbox.size() - filled, "no more arrives than was sent");
    std::memcpy(&inbox[filled], data.data(), data.size());
    filled += data.size();
  }

  bytes landing() noexcept override {
    return offers_landing ? bytes(inbox).subspan(filled) : bytes();
  }

  void landed(std::size_t count) noexcept override {
    filled += count;
    copied_once += count;
  }

  void writable() noexcept override {
    while (!unsent.empty()) {
      const const_bytes head = unsent.first(std::min(next_cut(), unsent.size()));
      const const_bytes rest = unsent.subspan(head.size());
      const std::array parts{head, rest.first(std::min(next_cut(), rest.size()))};
      const std::size_t taken = lane.send(parts);
      unsent = unsent.subspan(taken);
      if (taken != parts[0].size() + parts[1].size()) return;
    }
  }

  bool may_have_stale_writes() const noexcept override { return checks_stale_writes; }
  void failed(const ur::detail::lane_failure& why) noexcept override {
    failure = why.text;
    cause = why.cause;
  }
  void completed(void* /*cookie*/) noexcept override { failure = "a transfer completed"; }
  void fenced() noexcept override { failure = "a fence was late"; }

  detail::event_loop* loop_;
};

/// Both ends on one loop. `data` is a region, so it can be offered for a single copy.
struct two_ends {
  explicit two_ends(std::size_t size) : two_ends(size, run_handshake()) {}

  two_ends(std::size_t size, std::tuple<detail::shm_connection, detail::shm_connection> connections)
      : data(ctx.allocate<std::byte>(size)),
        writer(ctx, std::get<0>(std::move(connections))),
        reader(ctx, std::move(std::get<1>(connections)), size) {  // NOLINT(bugprone-use-after-move)
    fill_with_pattern(data, size);
  }

  bool transfer(const_bytes source) {
    writer.send(source);
    writer.run_until([&] { return writer.finished() && reader.finished(); });
    return same_bytes(reader.inbox, data);
  }

  ur::context ctx;
  ur::region<std::byte> data;
  end writer;
  end reader;
};

}  // namespace shm_test
