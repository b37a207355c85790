#pragma once

// Runs a channel's engine on the event loop: it pumps in the loop's flush, and ticks on a timer.

#include <atomic>

#include <usbrdma/io/detail/loop/event_loop.hpp>
#include <usbrdma/protocol/engine.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class ticked_engine_host : public engine_host {
 public:
  /// Called before each tick, and so at least once in a heartbeat period. It may call the engine.
  virtual void on_tick() noexcept = 0;
  virtual void after_tick() noexcept = 0;

 protected:
  ~ticked_engine_host() = default;
};

class engine_driver final : flusher, timer {
 public:
  engine_driver(event_loop& loop, ticked_engine_host& host, const engine::settings& chosen)
      : loop_(loop),
        host_(&host),
        last_tick_(loop.now()),
        engine_(host, loop.now(), loop.absence(), chosen) {}

  ~engine_driver() {
    loop_->cancel_flush(*this);
    loop_->timers().clear(*this);
  }

  event_loop& loop() const noexcept { return *loop_; }
  engine& protocol() noexcept { return engine_; }
  const engine& protocol() const noexcept { return engine_; }
  const std::atomic<time_point>& last_tick() const noexcept { return last_tick_; }
  bool is_established() const noexcept { return established_; }

  void request_pump() noexcept { loop_->request_flush(*this); }
  void request_lazy_pump() noexcept { loop_->request_lazy_flush(*this); }

  /// Starts the ticks, and so the peer timeout.
  void establish() noexcept {
    established_ = true;
    request_pump();
  }

 private:
  void flush() noexcept override {
    engine_.pump();
    const time_point due = engine_.next_tick();
    if (established_ && due != never && (!pending() || due < deadline()))
      loop_->timers().set(*this, due);
  }

  void on_expiry() noexcept override {
    last_tick_.store(loop_->now(), std::memory_order_relaxed);
    host_->on_tick();
    engine_.tick();
    host_->after_tick();
  }

  loop_ref loop_;
  ticked_engine_host* host_;
  bool established_ = false;
  std::atomic<time_point> last_tick_;  // The heartbeat thread reads it.
  engine engine_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
