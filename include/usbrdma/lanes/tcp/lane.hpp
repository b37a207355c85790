#pragma once

// The lane over TCP.

#include <poll.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <system_error>

#include <usbrdma/io/detail/net/tcp.hpp>
#include <usbrdma/protocol/lane.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A lane over one TCP connection. It moves bytes with calls that do not block, and uses the
/// backend only to sleep. So the kernel never holds a user's buffer, and closing the socket is a
/// complete fence.
class tcp_lane final : public lane, source, readiness_listener {
 public:
  tcp_lane(event_loop& loop, descriptor socket)
      : loop_(&loop), staging_(&loop.service<staging>()), socket_(std::move(socket)) {
    avoid_pacing(socket_.get());
    watch_.emplace(loop, socket_.get(), static_cast<readiness_listener&>(*this));
  }

  ~tcp_lane() override { fence(); }

  lane_traits traits() const noexcept override { return {}; }

  void start(lane_sink& sink) noexcept override {
    sink_ = &sink;
    loop_->activate(*this);
  }

  std::size_t send(std::span<const const_bytes> parts) noexcept override {
    std::array<iovec, max_parts> vectors;  // NOLINT(*-member-init)
    ensure(parts.size() <= vectors.size(), "a batch of packets fits one call");
    std::size_t offered = 0;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      vectors[i] = {unconst(parts[i]).data(), parts[i].size()};
      offered += parts[i].size();
    }
    const ssize_t result =
        offered <= small_send ? send_joined(parts) : send_vectors({vectors.data(), parts.size()});
    // A failure is reported by `poll`, after the bytes that did arrive.
    if (result < 0 && errno != EAGAIN && errno != EINTR) send_error_ = errno;
    const std::size_t taken = result < 0 ? 0 : static_cast<std::size_t>(result);
    if (taken < offered && send_error_ == 0) watch_->arm(direction::out);
    loop_->activate(*this);
    return taken;
  }

  bool fence() noexcept override {
    loop_->deactivate(*this);
    watch_.reset();
    reset_socket(std::move(socket_));
    return true;
  }

 private:
  /// The buffer for received bytes whose destination is not yet known. The engine copies them out
  /// at once, so all the lanes of a loop share one.
  struct staging {
    explicit staging(event_loop& /*loop*/) {}
    std::array<std::byte, std::size_t{128} << 10> memory{};
  };

  static constexpr std::size_t small_send = 2048;
  /// How much to read into the staging buffer during a bulk transfer. It is little, because more
  /// bulk data is likely to follow, and staged bytes are copied twice.
  static constexpr std::size_t look_ahead_in_bulk = 1024;
  static constexpr std::size_t bulk_read = std::size_t{16} << 10;
  static constexpr int reads_per_poll = 4;
  static constexpr duration long_pause = std::chrono::milliseconds(10);

  // The kernel takes one buffer more quickly than several.
  ssize_t send_joined(std::span<const const_bytes> parts) noexcept {
    std::array<std::byte, small_send> joined;  // NOLINT(*-member-init)
    std::byte* end = joined.data();
    for (const const_bytes part : parts) end = std::copy(part.begin(), part.end(), end);
    return ::send(socket_.get(), joined.data(), static_cast<std::size_t>(end - joined.data()),
                  MSG_NOSIGNAL);
  }

  ssize_t send_vectors(std::span<iovec> vectors) noexcept {
    msghdr message{};
    message.msg_iov = vectors.data();
    message.msg_iovlen = vectors.size();
    return ::sendmsg(socket_.get(), &message, MSG_NOSIGNAL);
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

  bool poll() noexcept override {
    const bool was_paused = loop_->now() - std::exchange(last_poll_, loop_->now()) > long_pause;
    if (was_paused && sink_->may_have_stale_writes() && was_reset()) return fail(ECONNRESET);
    for (int round = 0; round < reads_per_poll; ++round) {
      const bytes direct = sink_->landing();
      if (!socket_) return true;
      const bytes staged = std::span(staging_->memory)
                               .first(in_bulk_ ? look_ahead_in_bulk : staging_->memory.size());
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

  bool fail(int number) noexcept {
    const std::string text = std::system_category().message(number);
    sink_->failed(number == ECONNRESET ? reset_by_peer : lane_failure{text});
    return true;
  }

  bool arm() noexcept override {
    if (send_error_ != 0) return false;
    watch_->arm(direction::in);
    return true;
  }

  void on_ready(direction way) noexcept override {
    if (way == direction::out) return sink_->writable();
    loop_->activate(*this);
  }

  event_loop* loop_;
  staging* staging_;
  descriptor socket_;
  std::optional<watch> watch_;
  lane_sink* sink_ = nullptr;
  time_point last_poll_;
  int send_error_ = 0;
  bool in_bulk_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
