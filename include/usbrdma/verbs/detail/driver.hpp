#pragma once

// Joins a verbs connection to an event loop: polling, sleeping, and the calls that block.

#include <array>
#include <memory>
#include <optional>

#include <usbrdma/io/detail/loop/event_loop.hpp>
#include <usbrdma/io/detail/loop/offload.hpp>
#include <usbrdma/verbs/detail/connection.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

using shared_connection = std::shared_ptr<verbs_connection>;

/// `verbs_connection::connect`, off the loop.
inline task<> connect_off_loop(const shared_connection& connection, verbs::endpoint peer,
                               gid_entry source) {
  return offload([=] { connection->connect(peer, source); }, "connecting a queue pair");
}

/// Destroys a connection in the blocking pool, since the USB4 driver can take seconds over it.
inline offloaded_call<>::handle destroy_off_loop(event_loop& loop,
                                                 const shared_connection& connection,
                                                 std::function<void()> on_done = nullptr) noexcept {
  connection->begin_closing();
  return offloaded_call<>::start(
      loop, [connection]() noexcept { connection->destroy(); }, std::move(on_done));
}

/// The base of whatever posts to a connection from a loop. It polls while there is work, and then
/// sleeps on the completion channel.
class verbs_driver : source, readiness_listener, timer {
 protected:
  verbs_driver(event_loop& loop, shared_connection connection)
      : loop_(&loop), connection_(std::move(connection)) {
    watch_.emplace(loop, connection_->event_descriptor(), static_cast<readiness_listener&>(*this));
  }

  /// Does not wait for the fence. A derived class whose requests use memory that it does not own
  /// must call `finish_fence` itself.
  ~verbs_driver() {
    begin_fence();
    if (disposal_ != nullptr) disposal_->forget_on_done();
  }

  event_loop& loop() const noexcept { return *loop_; }
  verbs_connection& connection() const noexcept { return *connection_; }
  const shared_connection& share_connection() const noexcept { return connection_; }

  /// True until the fence begins. After that the connection belongs to another thread.
  bool live() const noexcept { return watch_.has_value(); }

  /// Has the loop poll for a while. Call it after posting.
  void expect_work() noexcept {
    if (live()) loop_->activate(*this);
  }

  bool poll() noexcept final {
    bool worked = live() && poll_once();
    while (live() && must_poll_again()) worked |= poll_once();
    return worked;
  }

  /// Stops polling and destroys the connection off the loop. Returns true if that is over already,
  /// and otherwise `on_fenced` follows.
  bool begin_fence() noexcept {
    if (live()) {
      watch_.reset();
      loop_->deactivate(*this);
      loop_->timers().clear(*this);
      disposal_ = destroy_off_loop(*loop_, connection_, [this] {
        disposal_ = nullptr;
        on_fenced();
      });
    }
    return disposal_ == nullptr;
  }

  /// Blocks until the fence is complete, in place of `on_fenced`.
  void finish_fence() noexcept {
    if (begin_fence()) return;
    std::exchange(disposal_, nullptr)->forget_on_done();
    connection_->destroy();
  }

 private:
  static constexpr duration first_fallback_poll = std::chrono::milliseconds(100);
  static constexpr duration fallback_poll_period = std::chrono::seconds(1);

  /// Handles the completions of one poll, which may be none. Returns whether it did other work too.
  virtual bool advance(std::span<const ibv_wc> done) noexcept = 0;
  /// Whether to poll again before the loop may do anything else. It must soon become false.
  virtual bool must_poll_again() const noexcept { return false; }
  /// The device can no longer report completions.
  virtual void on_broken(std::string_view reason) noexcept = 0;
  virtual void on_fenced() noexcept = 0;

  bool poll_once() noexcept {
    std::array<ibv_wc, 128> done;
    const int count = connection_->poll(done);
    if (count < 0) return broken("the completion queue has failed");
    // Whether or not its event arrives, a completion has used up the request for one.
    if (count > 0) event_requested_ = false;
    return advance(std::span(done).first(static_cast<std::size_t>(count))) || count > 0;
  }

  bool broken(std::string_view reason) noexcept {
    on_broken(reason);
    return true;
  }

  bool arm() noexcept final {
    if (!std::exchange(event_requested_, true) && !connection_->request_event()) {
      return !broken("ibv_req_notify_cq failed");
    }
    // Arming does not report completions that are already queued, so poll once more.
    if (poll() || !live()) return false;
    watch_->arm(direction::in);
    loop_->timers().set(*this, loop_->now() + first_fallback_poll);
    return true;
  }

  void on_ready(direction /*way*/) noexcept final {
    event_requested_ = false;
    if (connection_->take_event()) return expect_work();
    broken("the device has gone");
  }

  // The fallback timer: it polls a sleeping connection, so that a lost wake-up is a delay and not a
  // hang.
  void on_expiry() noexcept final {
    if (source::linked()) return;
    loop_->timers().set(*this, loop_->now() + fallback_poll_period);
    if (poll()) expect_work();
  }

  event_loop* loop_;
  shared_connection connection_;
  std::optional<watch> watch_;
  offloaded_call<>::handle disposal_;
  bool event_requested_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
