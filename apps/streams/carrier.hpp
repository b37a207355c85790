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

/// Sends frames on behalf of streams. A frame that has been handed over goes out even if its stream
/// ends, so nothing is ever cancelled half way.
class outbox {
 public:
  /// `large_frames` counts those that are on their way, for all streams of the channel.
  outbox(ur::channel& peer, ur::scope& tasks, std::size_t& large_frames)
      : peer_(&peer), tasks_(&tasks), large_frames_(&large_frames) {}

  bool carries_bulk() const noexcept { return *large_frames_ > 0; }

  void send(const header& bare) { tasks_->spawn(deliver(*peer_, bare)); }
  void send(frame data) { tasks_->spawn(deliver(*peer_, *large_frames_, std::move(data))); }

 private:
  // These may outlive the stream whose outbox this is. They leave it to `receive_frames` to report
  // that the peer has left, which it does after the peer's last frames.

  static ur::task<> deliver(ur::channel& peer, header bare) {
    try {
      co_await peer.send_value(bare, small_tag);
    } catch (const ur::error& failure) {
      if (!is_departure(failure)) throw;
    }
  }

  static ur::task<> deliver(ur::channel& peer, std::size_t& large_frames, frame data) {
    const bool is_large = data.size() > small_frame;
    if (is_large) ++large_frames;
    try {
      co_await peer.send(data.bytes(), is_large ? large_tag : small_tag);
    } catch (const ur::error& failure) {
      if (!is_departure(failure)) throw;
    }
    if (is_large) --large_frames;
  }

  ur::channel* peer_;
  ur::scope* tasks_;
  std::size_t* large_frames_;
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
