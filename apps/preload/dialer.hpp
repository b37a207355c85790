// Finds or makes the channel for each connection that the program opens.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "announcement.hpp"
#include "marks.hpp"
#include "session.hpp"

namespace preload {

class dialer {
 public:
  /// `use_tcp` takes a connection whose target is not under `exec`.
  dialer(network& net, std::function<void(connection&)> use_tcp)
      : net_(&net), use_tcp_(std::move(use_tcp)) {}

  /// Sooner or later `caller` opens, ends with an error, or goes to `use_tcp`.
  void connect(const std::shared_ptr<connection>& caller) {
    if (net_->tasks == nullptr) return caller->end(ECONNREFUSED);
    std::shared_ptr<route>& slot = routes_[caller->remote];
    if (slot && slot->link != nullptr && slot->link->can_open()) return open(*slot, caller);
    if (slot && !slot->waiting.empty()) return slot->waiting.push_back(caller);
    slot = std::make_shared<route>(route{.target = caller->remote, .waiting = {caller}});
    net_->tasks->spawn(serve(slot));
  }

 private:
  using clock = std::chrono::steady_clock;

  struct route {
    endpoint target;
    /// What the kernel would have chosen. It is kept, since there is no route while a cable is out.
    session::addresses addresses{};
    std::vector<std::shared_ptr<connection>> waiting;
    session* link = nullptr;
    /// The connections that the channel was made for. Later ones may find that it is out of date.
    std::set<std::shared_ptr<connection>> first{};
  };

  static std::optional<session::addresses> look_up_route(const endpoint& target) {
    // Connecting a UDP socket sends nothing.
    const int number = ::socket(target.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (number < 0) return std::nullopt;
    const own_descriptor probe(number, "socket");
    const endpoint::socket_address address = target.for_family(target.family());
    if (ORIGINAL(connect)(probe.get(), address.get(), address.size) != 0) return std::nullopt;
    return session::addresses{endpoint::of(probe.get(), ORIGINAL(getsockname)).value(),
                              endpoint::of(probe.get(), ORIGINAL(getpeername)).value()};
  }

  static void open(route& way, const std::shared_ptr<connection>& caller) {
    if (caller->local.is_wildcard()) {
      caller->local =
          way.addresses.caller.with_port(static_cast<std::uint16_t>(caller->local.port));
    }
    caller->remote = way.addresses.listener;
    way.link->open(caller);
  }

  /// Those that the program has not closed meanwhile.
  static std::vector<std::shared_ptr<connection>> take_waiting(route& way) {
    std::erase_if(way.waiting, [](const std::shared_ptr<connection>& each) {
      return each->current() != connection::state::connecting;
    });
    return std::exchange(way.waiting, {});
  }

  ur::task<> serve(std::shared_ptr<route> way) {
    try {
      const std::optional<announcement> heard = co_await discover(*way);
      if (heard) {
        co_await use_channel(*way, *heard);
      } else {
        for (const auto& caller : take_waiting(*way)) use_tcp_(*caller);
      }
    } catch (const std::exception& failure) {
      if (net_->tasks != nullptr) remark(way->target.text() + ": " + failure.what());
    }
    way->link = nullptr;
    for (const auto& caller : take_waiting(*way)) caller->end(ECONNREFUSED);
    forget(*way);
  }

  void forget(const route& way) {
    const auto found = routes_.find(way.target);
    if (found != routes_.end() && found->second.get() == &way) routes_.erase(found);
  }

  ur::task<std::optional<announcement>> discover(route& way) {
    const std::optional<session::addresses> addresses = look_up_route(way.target);
    if (!addresses) co_return std::nullopt;  // The kernel's `connect` will say why.
    way.addresses = *addresses;
    // A firewall that drops packets would cost every connection the whole timeout.
    const auto silent = silent_until_.find(way.target);
    if (silent != silent_until_.end() && clock::now() < silent->second) co_return std::nullopt;

    const ur::result<announcement> heard = co_await ur::attempt(ur::with_timeout(
        read_announcement(net_->ctx, way.addresses.listener), announcement_timeout));
    if (heard || heard.code() == ur::errc::cancelled) co_return heard.value();
    // The cause may be an outage, and a listener with a key would then refuse plain TCP.
    if (heard.code() == ur::errc::timed_out && !net_->options.authenticator) {
      silent_until_[way.target] = clock::now() + std::chrono::seconds(30);
    }
    if (explained_.insert(way.target).second) {
      remark("using plain TCP to " + way.target.text() + ", where nothing listens under `usbrdma " +
             "exec`, or a firewall hides port " +
             std::to_string(announcement_endpoint(way.target).port));
    }
    co_return std::nullopt;
  }

  ur::task<> use_channel(route& way, announcement heard) {
    if (heard.version != announcement().version) {
      throw ur::error(ur::errc::version_mismatch, "it is under another version of `usbrdma exec`");
    }
    const std::string address = way.addresses.listener.with_port(heard.channel_port).text();
    ur::channel peer = co_await ur::connect(net_->ctx, address, net_->options);
    co_await streams::greet(peer, "exec");
    if (net_->tasks == nullptr) co_return;  // The process is exiting.

    // Another process may listen on the port by now, so a refusal starts the search again, once.
    session link(*net_, std::move(peer), nullptr, [&](const std::shared_ptr<connection>& refused) {
      forget(way);
      if (way.first.erase(refused) == 0) return connect(refused);
      refused->end(ECONNREFUSED);
    });
    std::function<void()> open_waiting = [&] {
      way.link = &link;
      for (const auto& caller : take_waiting(way)) open(way, *way.first.insert(caller).first);
    };
    const ur::result<> outcome = co_await ur::attempt(link.run(std::move(open_waiting)));
    way.link = nullptr;
    outcome.value();
  }

  network* net_;
  std::function<void(connection&)> use_tcp_;
  std::map<endpoint, std::shared_ptr<route>> routes_;
  std::map<endpoint, clock::time_point> silent_until_;
  std::set<endpoint> explained_;
};

}  // namespace preload
