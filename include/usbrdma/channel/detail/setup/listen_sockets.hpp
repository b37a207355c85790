#pragma once

// A listener's sockets, and the bound on its connections that have yet to send a request.

#include <algorithm>
#include <list>
#include <memory>
#include <vector>

#include <usbrdma/core/result.hpp>
#include <usbrdma/io/detail/net/ports.hpp>
#include <usbrdma/io/detail/net/tcp.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The listening sockets for some addresses, all at one port.
class listen_sockets {
 public:
  listen_sockets() = default;

  /// Addresses with port 0 get one port that is free on all of them.
  listen_sockets(event_loop& loop, const std::vector<socket_address>& addresses,
                 const port_picker& ports) {
    // The given ports come first, so that one in use is reported and not taken for a bad pick.
    sockets_.resize(addresses.size());
    addresses_ = addresses;
    for (std::size_t i = 0; i < addresses.size(); ++i) {
      if (addresses[i].port() != 0) open(loop, i, addresses[i]);
    }
    if (std::ranges::count(addresses, 0, &socket_address::port) == 0) return;
    ports.open_at_free_port([&](std::uint16_t port) {
      for (std::size_t i = 0; i < addresses.size(); ++i) {
        if (addresses[i].port() == 0) port = open(loop, i, addresses[i].with_port(port));
      }
    });
  }

  const std::vector<shared_socket>& sockets() const noexcept { return sockets_; }
  const std::vector<socket_address>& addresses() const noexcept { return addresses_; }

  void close() noexcept {
    for (const shared_socket& socket : sockets_) socket->release();
  }

 private:
  /// Returns the port.
  std::uint16_t open(event_loop& loop, std::size_t index, const socket_address& address) {
    descriptor socket = listen_at(address);
    avoid_pacing(socket.get());
    addresses_[index] = local_address_of(socket.get());
    sockets_[index] = pollable::listening(loop, std::move(socket));
    return addresses_[index].port();
  }

  std::vector<shared_socket> sockets_;
  std::vector<socket_address> addresses_;
};

/// Bounds the connections that have yet to say who they are. At the limit, the oldest is reset once
/// it has waited for `eviction_age`, so that idle connections cannot keep a good one out.
class pending_handshakes : immovable {
 public:
  static constexpr std::size_t capacity = 128;

  class slot : immovable {
   public:
    slot(pending_handshakes& owner, shared_socket socket)
        : owner_(&owner),
          entry_(owner.waiting_.insert(owner.waiting_.end(), {std::move(socket), clock::now()})) {}

    ~slot() { owner_->waiting_.erase(entry_); }

   private:
    pending_handshakes* owner_;
    std::list<std::pair<shared_socket, time_point>>::iterator entry_;
  };

  task<> make_room() {
    while (waiting_.size() >= capacity) {
      const auto& [socket, since] = waiting_.front();
      if (clock::now() - since >= eviction_age) reset_socket(socket->release());
      co_await sleep(std::chrono::milliseconds(1));
    }
  }

 private:
  static constexpr duration eviction_age = std::chrono::milliseconds(500);

  std::list<std::pair<shared_socket, time_point>> waiting_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
