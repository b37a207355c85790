// What carried connections and listeners have in common: readiness, and those who wait for it.
//
// All that is declared here, and all that derives from it, is used under the context's lock.
#pragma once

#include <poll.h>

#include <functional>
#include <memory>
#include <vector>

namespace preload {

class subscription;

class carried_socket : public std::enable_shared_from_this<carried_socket> {
 public:
  /// Events that are reported whether or not they were asked for.
  static constexpr int always = POLLERR | POLLHUP | POLLNVAL;

  carried_socket() = default;
  carried_socket(const carried_socket&) = delete;
  virtual ~carried_socket() = default;

  /// As `poll` gives them. POLLNVAL means that the socket is closed, or no longer carried.
  virtual int events() const noexcept = 0;

  /// The program has closed its last descriptor for the socket. `reset` is SO_LINGER's wish.
  virtual void close(bool reset) = 0;

  /// Follows `close`, without the lock, and waits until the socket's ports are free.
  virtual void await_closed() noexcept {}

 protected:
  /// Tells those who wait for one of `kinds`, if it has occurred.
  void notify(int kinds = ~0) const;

 private:
  friend subscription;

  std::vector<const subscription*> subscriptions_;
};

/// While it lives, `callback` is called whenever one of `events` occurs on a socket, and at once if
/// one has. It must not change the socket or its subscriptions.
class subscription {
 public:
  subscription(std::shared_ptr<carried_socket> socket, int events, std::function<void()> callback)
      : socket_(std::move(socket)), events_(events), callback_(std::move(callback)) {
    if (ready() != 0) callback_();
    socket_->subscriptions_.push_back(this);
  }

  subscription(const subscription&) = delete;
  ~subscription() { std::erase(socket_->subscriptions_, this); }

  const carried_socket& socket() const noexcept { return *socket_; }
  int ready() const noexcept { return socket_->events() & (events_ | carried_socket::always); }

 private:
  friend carried_socket;

  std::shared_ptr<carried_socket> socket_;
  int events_;
  std::function<void()> callback_;
};

inline void carried_socket::notify(int kinds) const {
  for (const subscription* each : subscriptions_) {
    if ((each->ready() & kinds) != 0) each->callback_();
  }
}

inline constexpr int readable = POLLIN | POLLRDNORM;
inline constexpr int writable = POLLOUT | POLLWRNORM;

}  // namespace preload
