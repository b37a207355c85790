#pragma once

// The lane over TCP.

#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <system_error>

#include <usbrdma/io/detail/net/tcp.hpp>
#include <usbrdma/lanes/tcp/batch.hpp>
#include <usbrdma/lanes/tcp/bursts.hpp>
#include <usbrdma/protocol/lane.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A lane over one TCP connection. It moves bytes with calls that do not block, which it makes
/// itself or leaves to `tcp_batch`. So the kernel never holds a user's buffer, and closing the
/// socket is a complete fence.
class tcp_lane final : public lane, source, readiness_listener, tcp_batch::reader {
 public:
  tcp_lane(event_loop& loop, descriptor socket)
      : loop_(&loop), batch_(&loop.service<tcp_batch>()), socket_(std::move(socket)) {
    watch_.emplace(loop, socket_.get(), static_cast<readiness_listener&>(*this));
  }

  ~tcp_lane() override { fence(); }

  lane_traits traits() const noexcept override { return {}; }

  void start(lane_sink& sink) noexcept override {
    sink_ = &sink;
    poll_directly();
  }

  std::size_t send(std::span<const const_bytes> parts) noexcept override {
    if (!send_held()) return 0;
    std::array<iovec, max_parts> vectors;  // NOLINT(*-member-init)
    ensure(parts.size() <= vectors.size(), "a batch of packets fits one call");
    std::size_t offered = 0;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      vectors[i] = {unconst(parts[i]).data(), parts[i].size()};
      offered += parts[i].size();
    }
    if (offered <= small_send && uses_batches()) return hold(parts);
    const ssize_t result =
        offered <= small_send ? send_joined(parts) : send_large({vectors.data(), parts.size()});
    // A failure is reported by `poll`, after the bytes that did arrive.
    if (result < 0 && errno != EAGAIN && errno != EINTR) send_error_ = errno;
    const std::size_t taken = result < 0 ? 0 : static_cast<std::size_t>(result);
    if (taken < offered && send_error_ == 0) watch_->arm(direction::out);
    poll_directly();
    return taken;
  }

  // A busy host can make a fast lane seem slow for a while, so the highest figure counts.
  void note_capacity(double rate) noexcept override { capacity_ = std::max(capacity_, rate); }

  // A far end whose buffer is full acknowledges nothing more, but answers the probes of its window.
  bool reaches_far_end() const noexcept override {
    tcp_info state{};
    socklen_t size = sizeof state;
    return ::getsockopt(socket_.get(), IPPROTO_TCP, TCP_INFO, &state, &size) == 0 &&
           state.tcpi_state == TCP_ESTABLISHED && state.tcpi_unacked == 0 && state.tcpi_probes == 0;
  }

  // Bytes that find no route are not counted as unacknowledged, and the first probe takes 200 ms.
  bool holds_undelivered() const noexcept override {
    int queued = 0;
    return ::ioctl(socket_.get(), SIOCOUTQ, &queued) != 0 || queued > 0;
  }

  bool resends_in_vain() const noexcept override {
    tcp_info state{};
    socklen_t size = sizeof state;
    return ::getsockopt(socket_.get(), IPPROTO_TCP, TCP_INFO, &state, &size) == 0 &&
           state.tcpi_retransmits >= 3;
  }

  bool fence() noexcept override {
    if (!socket_) return true;
    watch_.reset();
    send_held();  // The engine counts those bytes as sent.
    if (source::linked()) batch_->remove_direct_lane();
    loop_->deactivate(*this);
    batch_->forget(*this);
    reset_socket(std::move(socket_));
    return true;
  }

 private:
  static constexpr std::size_t small_send = 2048;
  /// How much to read into the staging buffer during a bulk transfer. It is little, because more
  /// bulk data is likely to follow, and staged bytes are copied twice.
  static constexpr std::size_t look_ahead_in_bulk = 1024;
  static constexpr std::size_t bulk_read = std::size_t{16} << 10;
  /// A slow path often has a shaper. One whose bucket is smaller than a burst cuts that into
  /// packets, with a timer for each, which costs the sender more than smaller bursts do up to 2.5
  /// Gb/s.
  static constexpr double slow_below = 320e6;
  static constexpr std::size_t slow_burst = std::size_t{24} << 10;
  static constexpr int reads_per_poll = 4;
  static constexpr duration long_pause = std::chrono::milliseconds(10);

  /// A small send that the lane has taken. Its `buffer` is what the kernel has not.
  struct held_send final : batched_call {
    explicit held_send(tcp_lane& owner) noexcept : owner_lane(&owner) {  // NOLINT(*-member-init)
      way = direction::out;
      descriptor = owner.socket_.get();
    }

    void on_result() noexcept override { owner_lane->on_held_result(); }

    tcp_lane* owner_lane;
    std::array<std::byte, small_send> memory;
  };

  bool uses_batches() const noexcept { return !source::linked() && batch_->is_crowded(); }

  void poll_directly() noexcept {
    if (!source::linked()) batch_->add_direct_lane();
    loop_->activate(*this);
  }

  /// Takes all of a small send, and leaves a copy of it to the batch.
  std::size_t hold(std::span<const const_bytes> parts) noexcept {
    const bytes joined = join(parts, held_.memory);
    held_.buffer = joined;
    batch_->send(held_);
    return joined.size();
  }

  /// Sends at once what is held. If some is left, so that this is false, `writable` or `failed`
  /// follows.
  bool send_held() noexcept {
    batch_->withdraw(held_);
    if (held_.buffer.empty()) return true;
    perform_directly(held_);
    on_held_result();
    return held_.buffer.empty();
  }

  // The rest stays held even after an error, so that no later byte can follow a gap.
  void on_held_result() noexcept {
    if (held_.result >= 0) {
      held_.buffer = held_.buffer.subspan(static_cast<std::size_t>(held_.result));
    } else if (!would_block(held_.result)) {
      send_error_ = static_cast<int>(-held_.result);
      return poll_directly();
    }
    if (!held_.buffer.empty() && watch_) watch_->arm(direction::out);
  }

  static bytes join(std::span<const const_bytes> parts, bytes room) noexcept {
    std::byte* end = room.data();
    for (const const_bytes part : parts) end = std::copy(part.begin(), part.end(), end);
    return {room.data(), end};
  }

  // The kernel takes one buffer more quickly than several.
  ssize_t send_joined(std::span<const const_bytes> parts) noexcept {
    std::array<std::byte, small_send> room;  // NOLINT(*-member-init)
    const bytes joined = join(parts, room);
    return ::send(socket_.get(), joined.data(), joined.size(), MSG_NOSIGNAL);
  }

  ssize_t send_large(std::span<iovec> vectors) noexcept {
    const bool is_slow = capacity_ > 0 && capacity_ < slow_below;
    return is_slow ? send_in_bursts(socket_.get(), vectors, slow_burst)
                   : send_vectors(socket_.get(), vectors);
  }

  ssize_t receive(bytes direct, bytes staged) noexcept {
    if (direct.empty()) return ::recv(socket_.get(), staged.data(), staged.size(), 0);
    std::array<iovec, 2> vectors{{{direct.data(), direct.size()}, {staged.data(), staged.size()}}};
    msghdr message{};
    message.msg_iov = vectors.data();
    message.msg_iovlen = vectors.size();
    return ::recvmsg(socket_.get(), &message, 0);
  }

  bool was_reset() const noexcept {
    pollfd state{.fd = socket_.get(), .events = 0, .revents = 0};
    return ::poll(&state, 1, 0) > 0;
  }

  /// Notes that the lane is being read, and says whether the peer has fenced it during a pause.
  bool has_stale_writes() noexcept {
    const bool was_paused = loop_->now() - std::exchange(last_poll_, loop_->now()) > long_pause;
    return was_paused && sink_->may_have_stale_writes() && was_reset();
  }

  bool poll() noexcept override {
    if (has_stale_writes()) return fail(ECONNRESET);
    for (int round = 0; round < reads_per_poll; ++round) {
      const bytes direct = sink_->landing();
      if (!socket_) return true;
      awaits_payload_ = !direct.empty();
      const bytes staged =
          in_bulk_ ? batch_->staging().first(look_ahead_in_bulk) : batch_->staging();
      const ssize_t result = receive(direct, staged);
      if (result == 0) return fail(ECONNRESET);
      if (result < 0 && errno != EAGAIN && errno != EINTR) return fail(errno);
      if (result < 0) return send_error_ != 0 ? fail(send_error_) : round > 0;

      const auto count = static_cast<std::size_t>(result);
      const std::size_t landed = std::min(count, direct.size());
      const bool drained = count < direct.size() + staged.size();
      // Control frames come between large messages, so one small read does not end bulk mode. It
      // ends only when a further read in the same poll has no large destination either.
      if (direct.size() >= bulk_read || round > 0) in_bulk_ = direct.size() >= bulk_read;
      if (landed > 0) sink_->landed(landed);
      if (count > landed && socket_) sink_->receive(staged.first(count - landed));
      if (drained || !socket_) break;
    }
    return true;
  }

  bool is_paced() const noexcept override { return awaits_payload_; }

  int socket() const noexcept override { return socket_.get(); }

  void on_read(const socket_call& call) noexcept override {
    if (has_stale_writes() || call.result == 0) {
      fail(ECONNRESET);
    } else if (call.result > 0) {
      const auto count = static_cast<std::size_t>(call.result);
      sink_->receive(call.buffer.first(count));
      // More is likely to follow, and a direct read can put it straight in its place.
      if (socket_ && count == call.buffer.size()) return poll_directly();
    } else if (!would_block(call.result)) {
      fail(static_cast<int>(-call.result));
    }
    if (socket_) watch_->arm(direction::in);
  }

  bool fail(int number) noexcept {
    const std::string text = std::system_category().message(number);
    sink_->failed(number == ECONNRESET ? reset_by_peer : lane_failure{text});
    return true;
  }

  bool arm() noexcept override {
    if (send_error_ != 0) return false;
    watch_->arm(direction::in);
    batch_->remove_direct_lane();
    return true;
  }

  void on_ready(direction way) noexcept override {
    if (way == direction::in) return uses_batches() ? batch_->read(*this) : poll_directly();
    if (send_held()) sink_->writable();
  }

  event_loop* loop_;
  tcp_batch* batch_;
  descriptor socket_;
  std::optional<watch> watch_;
  lane_sink* sink_ = nullptr;
  time_point last_poll_;
  int send_error_ = 0;
  bool in_bulk_ = false;
  bool awaits_payload_ = false;
  double capacity_ = 0;  // Zero until it is known.
  held_send held_{*this};
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
