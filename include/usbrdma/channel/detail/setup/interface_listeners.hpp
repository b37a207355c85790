#pragma once

// Further listening sockets for the interfaces that share a subnet.
//
// An ordinary listener answers a SYN by the routing table, and so through the first interface on
// the subnet, where the caller does not expect it. One that is bound to an interface answers there,
// and the kernel prefers it for what arrives there.

#include <algorithm>
#include <string>
#include <vector>

#include <usbrdma/channel/detail/setup/listen_sockets.hpp>
#include <usbrdma/core/log.hpp>
#include <usbrdma/io/detail/net/interfaces.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class interface_listeners {
 public:
  /// Callers from beyond a router come to the listener's own port, and only lanes to the spare.
  enum class callers : std::uint8_t { on_link, anywhere };

  explicit interface_listeners(callers expected) : expected_(expected) {}

  /// These and those of `ordinary`.
  std::vector<shared_socket> sockets_with(const listen_sockets& ordinary) const {
    std::vector<shared_socket> all = ordinary.sockets();
    for (const entry& each : entries_) all.push_back(each.socket);
    return all;
  }

  /// Listens on each of `interfaces` that needs it, wherever `ordinary` does, and returns the new
  /// sockets. Those that are no longer needed go to `retired`, for the caller to close.
  [[gnu::cold]] std::vector<shared_socket> update(const listen_sockets& ordinary,
                                                  const std::vector<network_interface>& interfaces,
                                                  std::vector<shared_socket>& retired) {
    std::vector<entry> before = std::exchange(entries_, {});
    std::vector<shared_socket> fresh;
    for (const network_interface& each : interfaces) {
      if (!each.sharing.is_shared) continue;
      const unsigned index = ::if_nametoindex(each.name.c_str());
      for (const subnet& own : each.subnets) {
        if (expected_ == callers::anywhere && is_routed_by_another(own)) continue;
        const auto known = std::ranges::find_if(before, [&](const entry& old) {
          return old.interface == index && old.host == own.host;
        });
        if (known != before.end()) {
          entries_.push_back(std::move(*known));
          before.erase(known);
        } else if (const shared_socket added = try_listen(ordinary, each.name, own)) {
          entries_.push_back({index, own.host, added});
          fresh.push_back(added);
        }
      }
    }
    for (const entry& old : before) retired.push_back(old.socket);
    return fresh;
  }

  void close() noexcept {
    for (const entry& each : entries_) each.socket->release();
    entries_.clear();
  }

 private:
  struct entry {
    unsigned interface;  // The index, since a replugged cable has a new one and may keep its name.
    socket_address::octets host;
    shared_socket socket;
  };

  /// Lets two sockets share a port for as long as it lasts, and so no other program later.
  class port_sharing : immovable {
   public:
    explicit port_sharing(int socket) : socket_(socket) {
      set_option(socket, SOL_SOCKET, SO_REUSEPORT, 1);
    }

    ~port_sharing() {
      const int off = 0;
      ensure(::setsockopt(socket_, SOL_SOCKET, SO_REUSEPORT, &off, sizeof off) == 0,
             "a socket that took SO_REUSEPORT gives it up");
    }

   private:
    int socket_;
  };

  /// Whether the default route leaves by another interface on this subnet. A socket that is bound
  /// to this one would then have no way to answer a caller from beyond the router.
  static bool is_routed_by_another(const subnet& own) {
    // These addresses are reserved for documentation, so only a default route leads to them.
    const host_and_port beyond =
        parse_address(own.address().is_v4() ? "203.0.113.1:9" : "[2001:db8:ffff::1]:9");
    for (const socket_address& target : look_up(beyond, true)) {
      const std::optional<socket_address> source = source_toward(target);
      if (source && own.contains(source->host()) && source->host() != own.host) return true;
    }
    return false;
  }

  /// Null if `ordinary` does not listen at that address, or if it cannot be used yet.
  [[gnu::cold]] static shared_socket try_listen(const listen_sockets& ordinary,
                                                const std::string& interface, const subnet& own) {
    for (std::size_t i = 0; i < ordinary.sockets().size() && !own.is_scoped(); ++i) {
      const socket_address& at = ordinary.addresses()[i];
      const bool takes_family = !at.is_v4() || own.address().is_v4();
      const bool takes_it = at.is_wildcard() ? takes_family : at.host() == own.host;
      if (!takes_it || !ordinary.sockets()[i]->is_open()) continue;
      try {
        return listen_beside(*ordinary.sockets()[i], interface, {own.host, at.port()});
      } catch (const error& failure) {
        log(log_level::info, "cannot listen on ", interface, ": ", failure.what());
      }
    }
    return nullptr;
  }

  [[gnu::cold]] static shared_socket listen_beside(const pollable& ordinary,
                                                   const std::string& interface,
                                                   const socket_address& address) {
    descriptor socket = open_socket(address.family());
    set_option(socket.get(), SOL_SOCKET, SO_REUSEADDR, 1);
    avoid_pacing(socket.get());
    bind_to_interface(socket.get(), interface);
    {
      const port_sharing theirs(ordinary.get("listen"));
      const port_sharing ours(socket.get());
      if (const int number = try_bind(socket.get(), address); number != 0)
        throw system_failure(number, concat("cannot bind to ", address.text()));
      check(::listen(socket.get(), SOMAXCONN), "listen");
    }
    return pollable::listening(ordinary.loop(), std::move(socket));
  }

  callers expected_;
  std::vector<entry> entries_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
