#pragma once

// The bodies for io/socket.hpp.

#include <usbrdma/io/detail/net/deferred_listen.hpp>
#include <usbrdma/io/detail/net/ports.hpp>
#include <usbrdma/io/detail/net/race.hpp>

namespace usbrdma::inline USBRDMA_ABI {

socket::socket(detail::shared_socket connected) noexcept : state_(std::move(connected)) {
  state_->inherit_on_fork();  // A program may pass it on by `native_handle`.
}

task<socket> socket::connect(context& ctx, std::string_view address) {
  return dial(detail::loop_of(ctx), std::string(address));
}

task<socket> socket::dial(detail::event_loop& loop, std::string address) {
  std::vector<detail::socket_address> found = co_await detail::resolve(address);
  detail::shared_socket connected =
      co_await detail::connect_to_any(loop, std::move(found), std::chrono::milliseconds(250));
  co_return socket(std::move(connected));
}

task<std::size_t> socket::recv_some_bytes(detail::bytes buffer) {
  return detail::receive_some(state(), buffer);
}

task<> socket::recv_bytes(detail::bytes buffer) { return detail::receive_all(state(), buffer); }
task<> socket::send_bytes(detail::const_bytes data) { return detail::send_all(state(), data); }

void socket::shutdown_send() {
  const detail::loop_guard guard(state()->lock());
  state()->flush_sends();
  if (::shutdown(native_handle(), SHUT_WR) == 0) return;
  throw detail::system_failure(errno == ENOTCONN ? ECONNRESET : errno, "shutdown");
}

void socket::close() noexcept {
  if (!state_) return;
  const detail::loop_guard guard(state_->lock());
  state_->release();
}

void socket::reset() noexcept {
  if (!state_) return;
  const detail::loop_guard guard(state_->lock());
  detail::reset_socket(state_->release());
}

std::string socket::local_address() const {
  return detail::local_address_of(native_handle()).text();
}

std::string socket::remote_address() const {
  return detail::remote_address_of(native_handle()).text();
}

int socket::native_handle() const { return state()->get("socket"); }

struct acceptor::state {
  explicit state(context& ctx) : loop(&detail::loop_of(ctx)), lock(loop->lock()) {}

  const detail::shared_socket& socket() const {
    if (!listening) throw error(errc::closed, "acceptor: the socket is closed");
    return listening;
  }

  detail::event_loop* loop;
  detail::shared_loop_lock lock;  // A closed acceptor may outlive the loop.
  std::shared_ptr<detail::deferred_listen> resolving;
  detail::shared_socket listening;
};

acceptor::acceptor(context& ctx, std::string_view address) : state_(std::make_shared<state>(ctx)) {
  state_->resolving = detail::deferred_listen::start(
      *state_->loop, {detail::parse_address(address)},
      [own = state_.get()](const std::vector<detail::socket_address>& found) {
        const auto open = [&](std::uint16_t port) {
          return detail::listen_at(found[0].with_port(port));
        };
        const std::uint16_t given = found[0].port();
        own->listening = detail::pollable::listening(
            *own->loop, given != 0 ? open(given) : detail::port_picker().open_at_free_port(open));
        own->listening->inherit_on_fork();
      });
}

std::string acceptor::address() const {
  const state& own = *checked_state();
  const detail::loop_guard guard(own.lock);
  if (own.resolving) own.resolving->finish();
  return detail::local_address_of(own.socket()->get("acceptor")).text();
}

void acceptor::close() noexcept {
  if (!state_) return;
  const detail::loop_guard guard(state_->lock);
  if (state_->resolving) std::exchange(state_->resolving, {})->abandon();
  if (state_->listening) state_->listening->release();
}

task<socket> acceptor::next(std::shared_ptr<state> own) {
  if (own->resolving) co_await detail::deferred_listen::await_finish(own->resolving);
  detail::shared_socket accepted = co_await detail::accept_socket(own->socket());
  co_return detail::internal::make<socket>(std::move(accepted));
}

}  // namespace usbrdma::inline USBRDMA_ABI
