#pragma once

// The bodies for channel/listener.hpp.

#include <usbrdma/channel/detail/setup/channel_acceptor.hpp>
#include <usbrdma/channel/detail/setup/open_channel.hpp>

namespace usbrdma::inline USBRDMA_ABI {

task<channel> listener::accept() {
  return detail::channel_acceptor::accept(state().shared_from_this());
}

std::vector<std::string> listener::addresses() const {
  const detail::loop_guard guard(state().loop().lock());
  std::vector<std::string> texts;
  for (const detail::socket_address& address : state().addresses()) texts.push_back(address.text());
  return texts;
}

void listener::close() noexcept {
  if (!state_) return;
  const detail::loop_guard guard(state_->loop().lock());
  state_->close();
  accepting_.reset();
}

listener listen(context& ctx, std::span<const std::string> addresses,
                const channel_options& options) {
  return detail::listen_avoiding(ctx, addresses, options, {});
}

listener detail::listen_avoiding(context& ctx, std::span<const std::string> addresses,
                                 const channel_options& options,
                                 std::vector<std::uint16_t> reserved) {
  std::vector<host_and_port> names;
  for (const std::string& address : split_addresses(addresses)) {
    names.push_back(parse_address(address));
  }
  event_loop& loop = loop_of(ctx);
  std::shared_ptr<channel_acceptor> state;
  {
    const loop_guard guard(loop.lock());
    channel_settings settings(options);
    settings.ports.reserve(std::move(reserved));
    state = make_guarded<channel_acceptor>(loop.lock(), loop, std::move(settings));
  }
  return internal::make<listener>(state, state->start(std::move(names)));
}

}  // namespace usbrdma::inline USBRDMA_ABI
