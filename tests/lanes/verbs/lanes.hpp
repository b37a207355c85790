#pragma once

// Verbs lanes without a channel: the transport's handshake over loopback, and a sink that records.

#include <usbrdma/lanes/verbs/transport.hpp>

#include "verbs/rig.hpp"

namespace test {

inline ur::detail::verbs_transport& verbs_of(ur::context& ctx) {
  return ur::detail::loop_of(ctx).service<ur::detail::verbs_transport>();
}

/// The endpoints of the devices that are named, from a survey made now.
inline std::vector<ur::detail::endpoint> endpoints_named(ur::context& ctx,
                                                         const std::vector<std::string>& names) {
  std::vector<ur::detail::endpoint> found =
      ur::detail::verbs_transport(ur::detail::loop_of(ctx)).survey().endpoints;
  std::erase_if(found, [&](const auto& each) { return std::ranges::count(names, each.name) == 0; });
  return found;
}

inline ur::detail::pairing pairing_of(ur::context& ctx, const std::string& near,
                                      const std::string& far) {
  return {endpoints_named(ctx, {near}).at(0), endpoints_named(ctx, {far}).at(0), true};
}

/// What each side's half of a handshake came to: a lane, or else the text of its error.
struct verbs_half {
  std::unique_ptr<ur::detail::lane> lane;
  std::string failure;
};

/// Runs one half, and passes its error on to the other side as a channel does.
inline ur::task<verbs_half> run_half(ur::context& ctx, ur::detail::shared_socket socket,
                                     ur::detail::pairing ends, bool dialling) {
  ur::detail::record_socket talk(std::move(socket));
  verbs_half half;
  std::optional<ur::error> refusal;
  try {
    auto opening = dialling ? verbs_of(ctx).dial(talk, ends) : verbs_of(ctx).answer(talk, ends);
    half.lane = co_await std::move(opening);
  } catch (const ur::error& failure) {
    refusal = failure;
    half.failure = failure.what();
  }
  if (refusal) co_await talk.refuse(*refusal);
  co_return half;
}

struct socket_pair {
  ur::socket near;
  ur::socket far;

  static ur::task<socket_pair> open(ur::context& ctx) {
    ur::acceptor door(ctx, "127.0.0.1:0");
    const std::string address = door.address();
    ur::socket near = co_await ur::socket::connect(ctx, address);
    ur::socket far = co_await door.accept();
    co_return socket_pair{std::move(near), std::move(far)};
  }

  static ur::detail::shared_socket inner(ur::socket& socket) {
    return ur::detail::internal::state(socket);
  }
};

struct verbs_ends {
  verbs_half near;
  verbs_half far;

  bool opened() const { return near.lane != nullptr && far.lane != nullptr; }
};

inline ur::task<verbs_ends> shake_hands(ur::context& ctx, ur::detail::pairing ends) {
  socket_pair sockets = co_await socket_pair::open(ctx);
  const ur::detail::pairing mirrored{ends.remote, ends.local, true};
  auto dialling = run_half(ctx, socket_pair::inner(sockets.near), ends, true);
  auto answering = run_half(ctx, socket_pair::inner(sockets.far), mirrored, false);
  auto halves = co_await ur::when_all(std::move(dialling), std::move(answering));
  co_return verbs_ends{std::move(std::get<0>(halves)), std::move(std::get<1>(halves))};
}

inline ur::task<verbs_ends> shake_hands(ur::context& ctx, const std::string& near,
                                        const std::string& far) {
  return shake_hands(ctx, pairing_of(ctx, near, far));
}

}  // namespace test
