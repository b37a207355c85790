// A listener of the program's, which takes connections from channels and from plain TCP.
#pragma once

#include <deque>
#include <memory>
#include <set>
#include <string>
#include <variant>

#include "announcement.hpp"
#include "marks.hpp"
#include "placeholder.hpp"
#include "session.hpp"

namespace preload {

class listening_socket final : public carried_socket {
 public:
  struct plain_caller {
    own_descriptor socket;
    endpoint remote;
  };

  using caller = std::variant<std::shared_ptr<connection>, plain_caller>;

  listening_socket(network& net, const endpoint& local) : net_(&net), local_(local) {}

  /// Does what `listen` does to `descriptor`, and opens the ports for channels. Callers can find
  /// those first, so that none takes this for a plain listener.
  void start(int descriptor, int backlog) {
    own_descriptor announcer = open_announcer(descriptor);
    ur::listener channels = ur::listen(net_->ctx, channel_address(), net_->options);
    own_descriptor plain(ORIGINAL(fcntl)(descriptor, F_DUPFD_CLOEXEC, 0), "dup");
    check(ORIGINAL(listen)(descriptor, backlog), "listen");
    most_plain_ = static_cast<std::size_t>(std::clamp(backlog, 1, SOMAXCONN));
    tasks_ = net_->ctx.start(run(std::move(announcer), std::move(channels), std::move(plain)));
  }

  int events() const noexcept override {
    if (is_closed_) return POLLHUP;
    return callers_.empty() ? 0 : readable;
  }

  bool is_closed() const noexcept { return is_closed_; }

  /// Null if nobody waits.
  caller* next() noexcept { return callers_.empty() ? nullptr : &callers_.front(); }
  void pop() noexcept { callers_.pop_front(); }

  void close(bool /*reset*/) override {
    if (std::exchange(is_closed_, true)) return;
    if (tasks_.valid()) tasks_.cancel();
    for (caller& each : std::exchange(callers_, {})) turn_away(each);
    for (session* each : sessions_) each->finish_when_idle();
    notify();
  }

  void await_closed() noexcept override { tasks_ = {}; }

 private:
  static constexpr std::chrono::milliseconds retry_pause{50};

  /// A listener on one address gets every cable only if a key keeps out those who could not have
  /// reached that address.
  std::string channel_address() const {
    if (local_.is_loopback() || !net_->options.authenticator) return local_.with_port(0).text();
    return local_.family() == AF_INET ? "0.0.0.0:0" : "[::]:0";
  }

  own_descriptor open_announcer(int listener) const {
    const int family = placeholder::family_of(listener);
    own_descriptor announcer(::socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                             "socket");
    set_option(announcer.get(), SOL_SOCKET, SO_REUSEADDR, 1);
    if (family == AF_INET6) {
      set_option(announcer.get(), IPPROTO_IPV6, IPV6_V6ONLY,
                 option_of(listener, IPPROTO_IPV6, IPV6_V6ONLY).value());
    }
    const endpoint where = announcement_endpoint(local_);
    const std::string step = "carrying " + local_.text() + " also needs " + where.text();
    const endpoint::socket_address address = where.for_family(family);
    check(::bind(announcer.get(), address.get(), address.size), step.c_str());
    check(ORIGINAL(listen)(announcer.get(), SOMAXCONN), step.c_str());
    return announcer;
  }

  ur::task<> run(own_descriptor announcer, ur::listener channels, own_descriptor plain) {
    const ur::result<std::tuple<std::monostate, std::monostate, std::monostate>> outcome =
        co_await ur::attempt(ur::when_all(announce(std::move(announcer), port_of(channels)),
                                          accept_channels(channels),
                                          accept_plain(std::move(plain))));
    channels.close();
    if (!is_closed_) remark(local_.text() + " takes no more callers: " + outcome.error().what());
  }

  static std::uint16_t port_of(const ur::listener& channels) {
    const std::string address = channels.addresses().front();
    return static_cast<std::uint16_t>(std::stoi(address.substr(address.rfind(':') + 1)));
  }

  ur::task<plain_caller> accept_from(int listener) {
    for (;;) {
      const ur::result<> woken = co_await ur::attempt(net_->ctx.readable(listener));
      if (woken.code() == ur::errc::cancelled || is_closed_) {
        throw ur::error(ur::errc::cancelled, "the listener has closed");
      }
      sockaddr_storage storage{};
      socklen_t size = sizeof storage;
      auto* address = reinterpret_cast<sockaddr*>(&storage);
      const int number = woken ? ORIGINAL(accept4)(listener, address, &size, SOCK_CLOEXEC) : -1;
      if (number >= 0) {
        co_return plain_caller{{number, "accept"}, endpoint::from(address, size).value()};
      }
      const std::error_code why =
          woken ? std::error_code(errno, std::system_category()) : woken.code();
      remark_once("cannot accept a caller, and will try again: " + why.message());
      co_await net_->ctx.sleep(retry_pause);
    }
  }

  ur::task<> announce(own_descriptor announcer, std::uint16_t channel_port) {
    const announcement news{.port = static_cast<std::uint16_t>(local_.port),
                            .channel_port = channel_port};
    for (;;) {
      const plain_caller asker = co_await accept_from(announcer.get());
      // This fails only if the asker has gone.
      ORIGINAL(send)(asker.socket.get(), &news, sizeof news, MSG_NOSIGNAL | MSG_DONTWAIT);
    }
  }

  ur::task<> accept_plain(own_descriptor listener) {
    for (bool is_first = true;; is_first = false) {
      // The rest wait in the kernel's backlog.
      while (callers_.size() > most_plain_) co_await net_->ctx.sleep(retry_pause);
      caller arrived = co_await accept_from(listener.get());
      const std::string who = std::get<plain_caller>(arrived).remote.text();
      if (net_->options.authenticator) {
        if (is_first)
          remark("refused " + who + ": a key is set, and it is not under `usbrdma exec`");
        turn_away(arrived);
      } else {
        if (is_first) remark("using plain TCP with " + who + ", which is not under `usbrdma exec`");
        add(std::move(arrived));
      }
    }
  }

  ur::task<> accept_channels(ur::listener& channels) {
    for (;;) {
      ur::channel peer = co_await channels.accept();
      auto self = std::static_pointer_cast<listening_socket>(shared_from_this());
      if (net_->tasks != nullptr) net_->tasks->spawn(serve(std::move(self), std::move(peer)));
    }
  }

  /// A channel outlives the listener for as long as it carries connections.
  static ur::task<> serve(std::shared_ptr<listening_socket> self, ur::channel peer) {
    ur::result<> outcome = co_await ur::attempt(streams::greet(peer, "exec"));
    if (outcome && !self->is_closed_ && self->net_->tasks != nullptr) {
      session link(*self->net_, std::move(peer), std::bind_front(&listening_socket::offer, self),
                   nullptr);
      self->sessions_.insert(&link);
      std::function<void()> nothing = [] {};
      outcome = co_await ur::attempt(link.run(std::move(nothing)));
      self->sessions_.erase(&link);
    }
    if (!outcome && outcome.code() != ur::errc::cancelled) remark(outcome.error().what());
  }

  bool offer(const std::shared_ptr<connection>& arrived) {
    if (is_closed_ || callers_.size() >= streams::max_streams) return false;
    add(arrived);
    return true;
  }

  void add(caller arrived) {
    callers_.push_back(std::move(arrived));
    notify();
  }

  static void turn_away(caller& unwanted) {
    if (const plain_caller* plain = std::get_if<plain_caller>(&unwanted)) {
      return set_option(plain->socket.get(), SOL_SOCKET, SO_LINGER, linger{1, 0});
    }
    std::get<std::shared_ptr<connection>>(unwanted)->close(/*reset=*/true);
  }

  network* net_;
  endpoint local_;
  std::deque<caller> callers_;
  std::size_t most_plain_ = 0;
  std::set<session*> sessions_;
  bool is_closed_ = false;
  ur::task_handle<> tasks_;
};

}  // namespace preload
