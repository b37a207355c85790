#pragma once

// The lane over shared memory.

#include <sys/socket.h>

#include <array>
#include <cstring>
#include <optional>

#include <usbrdma/io/detail/loop/event_loop.hpp>
#include <usbrdma/lanes/shm/cma_offer.hpp>
#include <usbrdma/lanes/shm/ring.hpp>
#include <usbrdma/protocol/lane.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// One end's resources after the handshake, from which its lane is made.
struct shm_connection {
  shm_segment segment;
  /// The pipe that this end writes.
  std::size_t side;
  /// Carries a byte to wake a peer that sleeps, and closes when the peer dies.
  descriptor socket;
  /// `token` is set if the peer can read this process's memory, and `peer` if this process can read
  /// the peer's.
  std::optional<shm_token_page> token;
  std::optional<shm_peer_memory> peer;
};

/// A lane between two processes of one host. While both are awake it makes no system call, other
/// than for a single copy.
class shm_lane final : public lane, source, readiness_listener {
 public:
  static constexpr std::size_t smallest_offer = std::size_t{256} * 1024;

  shm_lane(event_loop& loop, shm_connection connection)
      : loop_(&loop),
        segment_(std::move(connection.segment)),
        out_(&segment_.pipe(connection.side)),
        in_(&segment_.pipe(1 - connection.side)),
        writer_(*out_),
        reader_(*in_),
        cma_sender_(*out_, std::move(connection.token)),
        cma_receiver_(*in_, connection.peer),
        socket_(std::move(connection.socket)) {
    watch_.emplace(loop, socket_.get(), static_cast<readiness_listener&>(*this));
  }

  ~shm_lane() override { fence(); }

  /// Shared memory has no cable to lose, so the lane may be silent for long before it is suspect.
  lane_traits traits() const noexcept override {
    return {.cheap_sends = true, .silence_limit = std::chrono::seconds(1)};
  }

  void start(lane_sink& sink) noexcept override {
    if (!socket_) return;
    sink_ = &sink;
    watch_->arm(direction::in);
    stay_awake();
  }

  std::size_t send(std::span<const const_bytes> parts) noexcept override {
    if (!socket_ || cma_sender_.outstanding()) return 0;
    blocked_ = false;
    std::size_t taken = delivered_ == 0 && declined_ == 0 ? writer_.fill_short(parts) : 0;
    if (taken == 0) taken = write(parts);
    publish(shm_header::kind::data);
    if (sink_ != nullptr) stay_awake();
    return taken;
  }

  void recall() noexcept override {
    if (!cma_sender_.outstanding()) return;
    delivered_ = cma_sender_.recall().copied;
    if (sink_ != nullptr) stay_awake();
  }

  bool reaches_far_end() const noexcept override { return true; }

  bool fence() noexcept override {
    if (!socket_) return true;
    sink_ = nullptr;
    shm_word(out_->writer_fenced).store(1);
    recall();
    loop_->deactivate(*this);
    watch_.reset();
    // Closing alone would not tell the peer while a child that is about to exec holds the socket.
    static_cast<void>(::shutdown(socket_.get(), SHUT_RDWR));
    socket_ = {};
    return true;
  }

 private:
  /// Bounds one poll, in records and slices.
  static constexpr int budget = 16;
  /// How long the writer keeps polling while the reader copies one slice.
  static constexpr duration longest_spin_wait = std::chrono::microseconds(500);

  std::size_t write(std::span<const const_bytes> parts) noexcept {
    std::size_t taken = 0;
    for (const const_bytes part : parts) {
      const std::size_t count = write(part);
      taken += count;
      blocked_ = count != part.size();
      if (blocked_) break;
    }
    return taken;
  }

  std::size_t write(const_bytes part) noexcept {
    std::size_t done = std::min(delivered_, part.size());
    delivered_ -= done;
    if (is_worth_offering(part.subspan(done))) {
      make_offer(part.subspan(done));
      return done;
    }
    while (done != part.size()) {
      const std::size_t count = writer_.append(part.subspan(done));
      done += count;
      declined_ -= std::min(declined_, count);
      if (done != part.size() && !publish(shm_header::kind::data)) break;
    }
    return done;
  }

  /// Only buffers on huge pages are offered, because the kernel pins each page that it copies from.
  /// On small pages that costs more than the ring's second copy, which the two processes make in
  /// parallel.
  bool is_worth_offering(const_bytes buffer) const noexcept {
    if (buffer.size() < smallest_offer || declined_ != 0 || !cma_sender_.enabled()) return false;
    const memory_block* block = loop_->memory()->find(buffer);
    return block != nullptr && block->asked_for_huge_pages();
  }

  void make_offer(const_bytes buffer) noexcept {
    publish(shm_header::kind::data);
    if (!writer_.has_room()) return;
    const cma_offer offer = cma_sender_.make_offer(buffer);
    ensure(writer_.append(std::as_bytes(std::span(&offer, 1))) == sizeof offer,
           "an offer fits a cell");
    publish(shm_header::kind::offer);
  }

  bool publish(shm_header::kind what) noexcept {
    if (!writer_.publish(what)) return false;
    wake(out_->reader_sleeps);
    return true;
  }

  // A side that goes to sleep sets its flag and then checks for work. The caller has published
  // work, and this checks the flag afterwards, so no wake-up is lost.
  void wake(std::uint64_t& flag) noexcept {
    const shm_word sleeps(flag);
    if (sleeps.load() == 0 || sleeps.exchange(0) == 0) return;
    // Other errors are harmless: if the socket is full the peer has wake-ups waiting, and a broken
    // socket is noticed when it is read.
    while (::send(socket_.get(), "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) < 0) {
      if (errno == EINTR) continue;
      if (errno == ENOMEM || errno == ENOBUFS)
        pending_failure_ = lane_failure{"there is no memory to wake the peer"};
      break;
    }
  }

  void stay_awake() noexcept {
    if (!source::linked()) {
      shm_word(in_->reader_sleeps).store(0, std::memory_order_relaxed);
      shm_word(out_->writer_sleeps).store(0, std::memory_order_relaxed);
    }
    loop_->activate(*this);
  }

  bool poll() noexcept override {
    const bool had_input = poll_input();
    const bool had_output = sink_ != nullptr && blocked_ && poll_output();
    if (sink_ == nullptr) return true;
    if (writer_.saw_bad_progress() || cma_sender_.saw_bad_progress())
      return fail({"the peer acknowledged unsent bytes"});
    if (pending_failure_ && !had_input) return fail(*pending_failure_);
    return had_input || had_output;
  }

  // After an idle poll only one record is read. Checking for a second costs a cache miss, which
  // would delay the reply to the first.
  bool poll_input() noexcept {
    const int most = streaming_ ? budget : 1;
    int steps = 0;
    while (steps != most && sink_ != nullptr && read()) ++steps;
    streaming_ = steps != 0;
    return streaming_;
  }

  bool read() noexcept {
    const shm_header header = reader_.peek();
    if (header.what == shm_header::kind::none && !cma_receiver_.busy()) return false;
    if (shm_word(in_->writer_fenced).load() != 0 && sink_->may_have_stale_writes()) {
      return fail(reset_by_peer);
    }
    if (cma_receiver_.busy()) return copy_offered();

    const const_bytes payload = reader_.payload(header);
    if (header.what == shm_header::kind::data && !payload.empty()) {
      sink_->receive(payload);
    } else if (header.what == shm_header::kind::offer && payload.size() == sizeof(cma_offer)) {
      cma_offer offer;
      std::memcpy(&offer, payload.data(), sizeof offer);
      cma_receiver_.accept(offer);
    } else {
      return fail({"the peer wrote a malformed record in shared memory"});
    }
    if (sink_ != nullptr && reader_.advance(payload.size())) wake(in_->writer_sleeps);
    return true;
  }

  bool copy_offered() noexcept {
    const std::size_t count = cma_receiver_.copy(sink_->landing());
    if (!cma_receiver_.busy()) wake(in_->writer_sleeps);
    if (count != 0) sink_->landed(count);
    return true;
  }

  bool poll_output() noexcept {
    if (cma_sender_.outstanding()) {
      const cma_offer_state state = cma_sender_.state();
      if (state.now != cma_offer_state::phase::ended) return spin_wait(state);
      const cma_sender::outcome outcome = cma_sender_.recall();
      if (cma_sender_.saw_bad_progress()) return true;
      delivered_ = outcome.copied;
      declined_ = outcome.left;
    } else if (!writer_.has_room()) {
      return writer_.saw_bad_progress();
    }
    blocked_ = false;
    sink_->writable();
    return true;
  }

  /// Whether the writer should keep polling because the reader is copying a slice. A slice takes
  /// longer than the loop spins, and the reader would sit idle while the writer is woken after
  /// each.
  bool spin_wait(cma_offer_state state) noexcept {
    if (state.now != cma_offer_state::phase::copying) return false;
    if (std::exchange(watched_slice_, state.word()) != state.word())
      spin_wait_start_ = loop_->now();
    return loop_->now() - spin_wait_start_ < longest_spin_wait;
  }

  bool arm() noexcept override {
    shm_word(in_->reader_sleeps).store(1);
    if (blocked_) shm_word(out_->writer_sleeps).store(1);
    const bool can_write =
        blocked_ &&
        (cma_sender_.outstanding() ? cma_sender_.state().now == cma_offer_state::phase::ended
                                   : writer_.has_room() || writer_.saw_bad_progress());
    const bool can_read = cma_receiver_.busy() || reader_.peek().what != shm_header::kind::none;
    return !can_write && !can_read && !pending_failure_;
  }

  void on_ready(direction /*way*/) noexcept override {
    std::array<char, 64> wake_ups{};
    const ssize_t count = ::recv(socket_.get(), wake_ups.data(), wake_ups.size(), MSG_DONTWAIT);
    if (count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR))) {
      watch_->arm(direction::in);
    } else {
      pending_failure_ = reset_by_peer;
      // The peer has fenced or died. A dead peer cannot set its own flag, so set it here.
      shm_word(in_->writer_fenced).store(1);
    }
    stay_awake();
  }

  bool fail(const lane_failure& why) noexcept {
    loop_->deactivate(*this);
    watch_.reset();
    std::exchange(sink_, nullptr)->failed(why);
    return true;
  }

  event_loop* loop_;
  shm_segment segment_;  // Kept after a fence, which can come while the sink reads from it.
  shm_pipe* out_;
  shm_pipe* in_;
  shm_writer writer_;
  shm_reader reader_;
  cma_sender cma_sender_;
  cma_receiver cma_receiver_;
  descriptor socket_;  // Until the fence.
  std::optional<watch> watch_;
  lane_sink* sink_ = nullptr;                    // From the start until a failure or the fence.
  std::optional<lane_failure> pending_failure_;  // Reported once the ring has been read to its end.

  bool blocked_ = false;       // The sink is owed a call to `writable`.
  bool streaming_ = false;     // The last poll found input.
  std::size_t delivered_ = 0;  // Bytes at the head of the next `send` that the peer has copied.
  std::size_t declined_ = 0;   // Bytes after those that must go through the ring.
  std::uint64_t watched_slice_ = 0;
  time_point spin_wait_start_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
