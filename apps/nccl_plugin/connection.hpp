#pragma once

// What the host's threads and the plugin's loop share: connections, their requests, and listeners.

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <stop_token>
#include <vector>

#include "report.hpp"

namespace nccl {

/// One message of a request.
struct part {
  std::span<std::byte> buffer;  // Once it is done, what the message filled.
  std::uint16_t host_tag;
  const void* registration;
};

/// One `isend` or `irecv`. Its non-atomic members belong to the loop while it is pending, and
/// otherwise to the host.
struct request {
  enum class stage { free, pending, done };

  void finish(status how) noexcept {
    outcome = how;
    now.store(stage::done, std::memory_order_release);
    now.notify_all();
  }

  std::atomic<stage> now = stage::free;
  std::vector<part> parts;
  status outcome = status::success;
};

class peer;

/// One end of a stream of messages that goes one way.
struct connection : std::enable_shared_from_this<connection> {
  enum class role { sender, receiver };

  explicit connection(role side)
      : side(side), requests(side == role::sender ? max_requests * max_group : max_requests) {}

  /// Null if every request is in use.
  request* claim(std::span<const part> parts) {
    const std::lock_guard lock(claiming);
    for (request& each : requests) {
      if (each.now.load(std::memory_order_acquire) != request::stage::free) continue;
      each.parts.assign(parts.begin(), parts.end());
      each.now = request::stage::pending;
      return &each;
    }
    return nullptr;
  }

  bool is_using(const void* registration) {
    const std::lock_guard lock(claiming);
    return std::ranges::any_of(requests, [&](const request& each) {
      return each.now == request::stage::pending &&
             std::ranges::count(each.parts, registration, &part::registration) > 0;
    });
  }

  void wait_until_idle() const noexcept {
    for (const request& each : requests) each.now.wait(request::stage::pending);
  }

  /// Refuses all further requests. Only the first cause is logged.
  status fail(const std::exception& cause) noexcept {
    const status code = status_of(cause);
    if (failure == status::success) {
      warn(cause.what());
      failure = code;
    }
    return code;
  }

  const role side;
  std::vector<request> requests;
  std::mutex claiming;
  std::atomic<bool> opened = false;
  std::atomic<status> failure = status::success;
  std::shared_ptr<connection> hosts_reference;  // From `connect` or `accept` until it is closed.

  // Only the loop changes the members below.
  std::shared_ptr<peer> via;
  std::uint32_t id = 0;                            // The sender chooses it.
  std::map<std::uint16_t, std::uint32_t> started;  // The count of messages with each host tag.
  std::size_t running = 0;
  std::stop_source stop;
  bool abandoned = false;  // Whether this end has given up.
  bool peer_has_closed = false;
};

using shared_connection = std::shared_ptr<connection>;

/// The listeners, each with the connections that wait for its `accept`. Any thread may use it.
class accept_queues {
 public:
  void open(std::uint64_t listener) {
    const std::lock_guard lock(mutex_);
    waiting_.try_emplace(listener);
  }

  /// False if there is no such listener.
  bool offer(std::uint64_t listener, const shared_connection& incoming) {
    const std::lock_guard lock(mutex_);
    const auto found = waiting_.find(listener);
    if (found == waiting_.end() || found->second.size() == max_backlog) return false;
    found->second.push_back(incoming);
    return true;
  }

  shared_connection take(std::uint64_t listener) {
    const std::lock_guard lock(mutex_);
    std::deque<shared_connection>& queue = waiting_.at(listener);
    if (queue.empty()) return nullptr;
    shared_connection next = std::move(queue.front());
    queue.pop_front();
    return next;
  }

  /// Returns the connections that nobody took.
  std::deque<shared_connection> close(std::uint64_t listener) {
    const std::lock_guard lock(mutex_);
    std::deque<shared_connection> left = std::move(waiting_.at(listener));
    waiting_.erase(listener);
    return left;
  }

 private:
  static constexpr std::size_t max_backlog = 1024;

  std::mutex mutex_;
  std::map<std::uint64_t, std::deque<shared_connection>> waiting_;
};

}  // namespace nccl
