// Sends and receives the frames of all streams on a channel.
#pragma once

#include <array>
#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "frames.hpp"

namespace streams {

/// What each end sends first.
struct greeting {
  bool operator==(const greeting&) const = default;

  std::array<char, 8> service{};
  std::uint64_t version = 1;
};

/// Throws unless the far end runs the command `service`, in this version.
inline ur::task<> greet(ur::channel& peer, std::string_view service) {
  greeting ours;
  service.copy(ours.service.data(), ours.service.size());
  co_await peer.send_value(ours, small_tag);
  const ur::result<greeting> theirs = co_await ur::attempt(
      ur::with_timeout(peer.recv_value<greeting>(small_tag), std::chrono::seconds(10)));
  if (theirs && theirs.value() == ours) co_return;
  if (theirs.code() == ur::errc::cancelled) theirs.value();
  const std::string problem =
      peer.peer_id() + " is not a usbrdma " + std::string(service) + " of this version";
  if (theirs) throw ur::error(ur::errc::version_mismatch, problem);
  throw ur::error(theirs.code(), problem + ", or it has gone: " + theirs.error().what());
}

/// Whether the peer's leaving is why an operation failed.
inline bool is_departure(const ur::error& failure) {
  return failure.code() == ur::errc::closed || failure.code() == ur::errc::peer_lost;
}

/// The frames that are on their way, for all streams of a channel.
struct backlog {
  /// Far above what the credit of all streams allows. Only answers to a peer that sends and never
  /// receives can reach it.
  static constexpr std::size_t limit = max_streams * 64;

  std::size_t frames = 0;
  std::size_t large_frames = 0;
};

/// Sends frames on behalf of streams. A frame that has been handed over goes out even if its stream
/// ends, so nothing is ever cancelled half way.
class outbox {
 public:
  outbox(ur::channel& peer, ur::scope& tasks, backlog& pending)
      : peer_(&peer), tasks_(&tasks), pending_(&pending) {}

  bool carries_bulk() const noexcept { return pending_->large_frames > 0; }

  void send(const header& bare) { tasks_->spawn(deliver(*peer_, *pending_, bare)); }
  void send(frame data) { tasks_->spawn(deliver(*peer_, *pending_, std::move(data))); }

 private:
  static std::span<const std::byte> bytes_of(frame& data) { return data.bytes(); }
  static std::span<const std::byte> bytes_of(header& bare) {
    return std::as_bytes(std::span(&bare, 1));
  }

  /// It may outlive the stream whose outbox this is. It leaves it to `receive_frames` to report
  /// that the peer has left, which that does after the peer's last frames.
  template <class Frame>
  static ur::task<> deliver(ur::channel& peer, backlog& pending, Frame data) {
    const std::span<const std::byte> bytes = bytes_of(data);
    const bool is_large = bytes.size() > small_frame;
    expect(++pending.frames <= backlog::limit, "requests, and takes no answers");
    if (is_large) ++pending.large_frames;
    try {
      co_await peer.send(bytes, is_large ? large_tag : small_tag);
    } catch (const ur::error& failure) {
      if (!is_departure(failure)) throw;
    }
    if (is_large) --pending.large_frames;
    --pending.frames;
  }

  ur::channel* peer_;
  ur::scope* tasks_;
  backlog* pending_;
};

/// Gives `dispatch` every frame that the peer has delivered, and then throws why the channel ended.
inline ur::task<> receive_frames(ur::channel& peer, frame_pool& pool,
                                 std::function<void(frame)> dispatch) {
  std::optional<ur::error> end;
  auto receive = [&](ur::tag label) -> ur::task<> {
    try {
      for (;;) {
        frame next(pool);
        const std::size_t size = co_await peer.recv(next.bytes(), label);
        expect(size >= sizeof(header), "a frame without a header");
        next.resize(size);
        dispatch(std::move(next));
      }
    } catch (const ur::error& failure) {
      if (!is_departure(failure)) throw;
      end.emplace(failure);
    }
  };
  // A large frame moves only once a receive is posted for it, so a whole window's worth are.
  auto receive_all = [&](ur::scope& tasks) {
    for (std::uint32_t i = 0; i < window; ++i) tasks.spawn(receive(large_tag));
    return receive(small_tag);
  };
  co_await ur::with_scope(receive_all);
  throw ur::error(*end);
}

}  // namespace streams
