#pragma once

// The event loop behind a `context`, and the interfaces by which lanes and sockets attach to it.

#include <sched.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <typeindex>
#include <utility>
#include <vector>

#include <usbrdma/core/detail/nursery.hpp>
#include <usbrdma/core/log.hpp>
#include <usbrdma/io/detail/descriptor.hpp>
#include <usbrdma/io/detail/loop/absence.hpp>
#include <usbrdma/io/detail/loop/backend.hpp>
#include <usbrdma/io/detail/loop/blocking_pool.hpp>
#include <usbrdma/io/detail/loop/driver.hpp>
#include <usbrdma/io/detail/loop/source_set.hpp>
#include <usbrdma/io/detail/loop/spin_policy.hpp>
#include <usbrdma/io/detail/loop/timer_heap.hpp>
#include <usbrdma/memory/detail/registry.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Output that is gathered during a pass of the loop, and handed over before user code resumes.
class flusher : public list_node<flusher> {
 public:
  virtual void flush() noexcept = 0;

 protected:
  ~flusher() = default;
};

/// Poll, flush, run what is ready, flush; when idle spin briefly, then sleep. One thread at a time
/// uses it, and its `loop_driver` decides which.
class event_loop final : public scheduler, readiness_listener {
 public:
  event_loop(std::unique_ptr<backend> kernel, spin_policy spin)
      : kernel_(std::move(kernel)),
        wakeup_event_(descriptor::closed_on_fork(
            [] { return check(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"); })),
        wakeup_interest_{.descriptor = wakeup_event_.get(), .listener = this},
        spin_(spin) {
    arm(wakeup_interest_, direction::in);
  }

  ~event_loop() {
    require_own_process();
    if (driver_ != nullptr) driver_->detach();
    const loop_guard guard(lock());
    const running_here inside(*this);
    const auto idle = [this] { return background_count_ == 0; };
    refresh_now();
    background_stop_.cancel();
    run(idle);
    // A blocking call's `run` may start another blocking call, so repeat until nothing is posted.
    for (blocking_pool_.join(); run_posted(); blocking_pool_.join()) {
      run_ready();
      run(idle);
    }
    while (!services_.empty()) services_.pop_back();
    if (loop_refs_ != 0) {
      panic("a context was destroyed before one of its channels, listeners, sockets or handles");
    }
    kernel_->remove(wakeup_interest_);
  }

  /// Every scheduler is an event loop.
  static event_loop& of(scheduler& base) noexcept { return static_cast<event_loop&>(base); }

  /// The time as the loop last read it. The reference stays valid.
  const time_point& now() const noexcept { return now_; }

  /// Reads the clock again. Call it before setting a deadline after user code, which may have run
  /// for any time.
  void refresh_now() noexcept { now_ = clock::now(); }

  /// For how long the loop was away, while it catches up with what happened meanwhile. Otherwise
  /// zero. The reference stays valid.
  const duration& absence() const noexcept { return absence_; }

  /// The time until the next pass counts as an absence.
  void leave() noexcept { presence_.leave(now_); }

  /// The same for a foreign loop's wait. That may be mere sleep, so the loop then catches up only
  /// briefly, and the other loop's handlers are not held up.
  void leave_for_foreign_wait() noexcept {
    leave();
    after_foreign_wait_ = true;
  }

  backend& kernel() const noexcept { return *kernel_; }
  timer_heap& timers() noexcept { return timers_; }
  const std::shared_ptr<memory_registry>& memory() const noexcept { return memory_; }
  loop_driver& driver() const noexcept { return *driver_; }

  void set_driver(std::shared_ptr<loop_driver> chosen) noexcept {
    driver_ = chosen.get();
    set_lock(std::move(chosen));
  }

  /// See `blocking_call`. The loop is not destroyed before the call's `run`.
  void offload(blocking_call& call) noexcept { blocking_pool_.submit(call, *this); }

  void activate(source& input) noexcept { sources_.activate(input); }
  void deactivate(source& input) noexcept { sources_.deactivate(input); }

  /// The loop spins until then, for input that cannot wake it.
  void keep_awake(time_point until) noexcept { awake_until_ = std::max(awake_until_, until); }

  void request_flush(flusher& output) noexcept {
    request_lazy_flush(output);
    flush_is_due_ = true;
  }

  /// Asks for a flush in this pass, which may come after its tasks.
  void request_lazy_flush(flusher& output) noexcept {
    if (!output.linked()) flushers_.push_back(output);
  }

  void cancel_flush(flusher& output) noexcept {
    if (output.linked()) flushers_.erase(output);
  }

  /// This loop's one `Service`, made from the loop on first use and destroyed with it.
  template <class Service>
  Service& service() {
    for (const auto& [type, object] : services_) {
      if (type == typeid(Service)) return *static_cast<Service*>(object.get());
    }
    const auto made = std::make_shared<Service>(*this);
    services_.emplace_back(typeid(Service), made);
    return *made;
  }

  /// A source of cancellation for background work, which the loop's end also triggers.
  std::shared_ptr<cancel_source> make_background_stop() {
    return std::make_shared<cancel_source>(&background_stop_);
  }

  /// Starts the library's own housekeeping, whose owner's destructor cannot wait for it. `work`
  /// must keep alive what it uses. The loop joins it at the latest when it is destroyed.
  void spawn_background(task<> work, const std::shared_ptr<cancel_source>& stop) {
    const running_here inside(*this);
    background(std::move(work), stop).start({this, stop.get()});
  }

  /// How long the thread that runs the loop has been without work.
  struct idle_time {
    time_point since;
    /// When a task last ran. `never` for the standby thread, which spins only briefly, since it
    /// takes its time from the program's computing.
    time_point waiting_since = never;
    unsigned passes = 0;
  };

  /// Runs until `done()` or `deadline`.
  template <std::predicate Done>
  void run(Done done, time_point deadline = never) noexcept {
    const running_here inside(*this);
    refresh_now();
    flush();
    for (idle_time idle{now_, now_}; !done();) {
      const bool busy = spin(idle);
      if (now_ >= deadline) break;
      if (!busy) sleep(deadline);
    }
    leave();
  }

  /// Makes a pass, inside `running_here`. False if it is time to sleep.
  bool spin(idle_time& idle) noexcept {
    // Reading the clock takes longer than all the rest of an idle pass.
    if (idle.passes++ % 8 == 0) {
      const time_point before = std::exchange(now_, clock::now());
      if (idle.passes > 1 && now_ - before > preemption) spin_.on_preemption(now_);
    }
    if (pass(!sources_.empty(), idle.waiting_since)) {
      idle.since = now_;
      idle.passes = 0;
      return true;
    }
    if (now_ - idle.since < spin_.base() || now_ < awake_until_) return true;
    if (idle.waiting_since != never && spin_.worth_spinning(idle.waiting_since, now_)) {
      offer_processor();
      return true;
    }
    idle.passes = 0;
    return false;
  }

  /// Makes a pass that may be the only one for a while, and says whether there was any work.
  bool poll() noexcept {
    const running_here inside(*this);
    refresh_now();
    time_point waiting_since = never;
    const bool worked = pass(false, waiting_since);
    leave();
    return worked;
  }

  /// Hands over the output that was gathered. False if there was none.
  bool flush() noexcept {
    if (flushers_.empty()) return false;
    while (flusher* output = flushers_.pop_front()) output->flush();
    flush_is_due_ = false;
    return true;
  }

  /// Arranges that all further work but the timers' makes the backend's descriptor readable, and
  /// returns when the first timer is due. Nothing, if there is work already.
  std::optional<time_point> prepare_wait() noexcept {
    if (!arm_everything() || !kernel_->prepare_wait()) return std::nullopt;
    presence_.sleep(now_, wake_up_time());
    return wake_up_time();
  }

  /// Makes the backend's descriptor readable. Any thread may call it.
  void wake() noexcept override {
    ensure(::eventfd_write(wakeup_event_.get(), 1) == 0, "the loop's eventfd is written");
  }

  void require_own_process() const noexcept { require_own_process(wakeup_event_); }

  /// `owned` is any descriptor of a context that is closed on fork.
  static void require_own_process(const descriptor& owned) noexcept {
    if (!owned.was_closed_by_fork()) return;
    panic(
        "a forked child used or destroyed its parent's context. Make a new context in the child, "
        "and leave by _exit or exec");
  }

 private:
  friend class loop_ref;
  friend class watch;

  /// Eight idle passes take far less than this, unless the thread loses its processor.
  static constexpr duration preemption = std::chrono::microseconds(200);

  bool pass(bool spinning, time_point& waiting_since) noexcept {
    const bool is_quick = presence_.begin_pass(now_);
    absence_ = presence_.length(now_);
    const std::uint64_t inputs = sources_.inputs();
    bool worked = absence_ > duration::zero() ? catch_up() : poll_input(spinning && is_quick);
    after_foreign_wait_ = false;
    worked |= timers_.expire(now_);
    if (flush_is_due_) worked |= flush();
    presence_.present_until(worked ? never : now_);
    worked |= run_tasks(waiting_since, sources_.inputs() != inputs);
    return flush() || worked;
  }

  bool poll_input(bool spinning) noexcept {
    const bool worked = kernel_->poll(spinning);
    return sources_.poll() || worked;
  }

  /// After an absence another may follow. So this empties and refills the kernel's buffers, as a
  /// program would with a plain socket, until nothing moves or the tasks have waited long enough.
  /// While no task is ready it also spins a little, since a peer's prompt answer saves a whole
  /// pass.
  [[gnu::noinline]] bool catch_up() noexcept {
    const duration counted =
        std::min<duration>(absence_, std::chrono::milliseconds(after_foreign_wait_ ? 4 : 100));
    const time_point deadline = now_ + (counted / 2);
    bool worked = false;
    for (duration spin_left = counted / 64; now_ < deadline && spin_left > duration::zero();) {
      const time_point began = now_;
      const bool polled = poll_input(false);
      const bool moved = flush() || polled;
      refresh_now();
      worked |= moved;
      if (moved) continue;
      if (!worked || has_ready() || spin_.base() == duration::zero()) break;
      spin_left -= now_ - began;
    }
    absence_ = {};
    return worked;
  }

  bool run_tasks(time_point& waiting_since, bool had_input) noexcept {
    if (presence_.times_tasks() && has_ready()) refresh_now();
    const time_point began = now_;
    const bool ran_posted = run_posted();
    if (!run_ready() && !ran_posted) return false;
    refresh_now();
    presence_.on_tasks(began, now_);
    sources_.begin_wait();
    if (waiting_since != never)
      spin_.on_wait_end(std::exchange(waiting_since, now_), began, had_input);
    return true;
  }

  /// The scheduler lets a thread that spins finish its time slice, although the rank that it waits
  /// for may be next in line. A yield ends that, and shows whether anyone was waiting.
  void offer_processor() noexcept {
    if (now_ - last_yield_ < spin_.base()) return;
    const time_point before = clock::now();
    ::sched_yield();
    last_yield_ = now_ = clock::now();
    if (now_ - before > spin_.base()) spin_.on_preemption(now_);
  }

  /// False if there is work already.
  bool arm_everything() noexcept {
    return sources_.arm_all() && !has_ready() && flushers_.empty() && begin_sleep();
  }

  time_point wake_up_time() const noexcept {
    return std::min<time_point>(timers_.earliest(), now_ + std::chrono::hours(1));
  }

  void sleep(time_point deadline) noexcept {
    if (!arm_everything()) return;
    refresh_now();
    const time_point until = std::min(wake_up_time(), deadline);
    presence_.sleep(now_, until);
    if (until > now_) kernel_->wait(until - now_);
    end_sleep();
  }

  void arm(interest& watched, direction way) noexcept {
    if (!std::exchange(watched.armed(way), true)) kernel_->arm(watched, way);
  }

  void on_ready(direction /*way*/) noexcept override {
    eventfd_t count = 0;
    ensure(::eventfd_read(wakeup_event_.get(), &count) == 0 || errno == EAGAIN,
           "the loop's eventfd is read");
    arm(wakeup_interest_, direction::in);
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): the frame keeps `stop` alive.
  fiber background(task<> work, std::shared_ptr<cancel_source> stop) {
    ++background_count_;
    try {
      co_await std::move(work);
    } catch (const std::exception& failure) {
      if (!stop->cancelled()) log(log_level::error, failure.what());
    } catch (...) {
      log_exception(log_level::error, "a callback threw");  // Such as a listener's authenticator.
    }
    --background_count_;
  }

  std::unique_ptr<backend> kernel_;
  descriptor wakeup_event_;
  interest wakeup_interest_;
  spin_policy spin_;
  time_point last_yield_;
  time_point awake_until_;
  bool after_foreign_wait_ = false;
  time_point now_ = clock::now();
  absence_meter presence_;
  duration absence_{};
  loop_driver* driver_ = nullptr;  // It is also the lock, which owns it.

  source_set sources_{now_, spin_};
  list<flusher, flusher> flushers_;
  bool flush_is_due_ = false;  // Whether one of them must precede the tasks.
  timer_heap timers_;
  std::size_t loop_refs_ = 0;

  std::shared_ptr<memory_registry> memory_ = std::make_shared<memory_registry>();
  cancel_source background_stop_;
  std::size_t background_count_ = 0;
  std::vector<std::pair<std::type_index, std::shared_ptr<void>>> services_;
  // Enough threads that a slow name server, and the rails of two cables that each take seconds to
  // close, delay no other call.
  blocking_pool blocking_pool_{16};
};

/// A counted reference to a loop. Destroying the loop while one exists aborts with a message.
class loop_ref : immovable {
 public:
  explicit loop_ref(event_loop& loop) noexcept : loop_(&loop) { ++loop_->loop_refs_; }
  ~loop_ref() { --loop_->loop_refs_; }

  event_loop& operator*() const noexcept { return *loop_; }
  event_loop* operator->() const noexcept { return loop_; }

 private:
  event_loop* loop_;
};

/// Tells a listener, once for each `arm`, that a descriptor is ready. It must be destroyed before
/// the descriptor is closed, and a descriptor has one watch at a time.
class watch : immovable {
 public:
  watch(event_loop& loop, int descriptor, readiness_listener& listener) noexcept
      : loop_(loop), interest_{.descriptor = descriptor, .listener = &listener} {}

  ~watch() {
    loop_->require_own_process();
    loop_->kernel_->remove(interest_);
  }

  /// Readiness that exists already is reported too. Arming twice is arming once.
  void arm(direction way) noexcept { loop_->arm(interest_, way); }

 private:
  loop_ref loop_;
  interest interest_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
