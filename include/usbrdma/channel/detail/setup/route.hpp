#pragma once

// A route to the peer, and the opening of a lane or a heartbeat connection on it.

#include <net/if.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include <usbrdma/channel/detail/connection.hpp>
#include <usbrdma/channel/detail/setup/mtu_search.hpp>
#include <usbrdma/channel/detail/setup/remote_endpoints.hpp>
#include <usbrdma/core/result.hpp>
#include <usbrdma/io/timeout.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The ports at which the accepting side takes a channel's further connections. The second is the
/// channel's own, and stays open after the listener has closed.
struct peer_ports {
  std::uint16_t listener = 0;
  std::uint16_t spare = 0;
};

/// Why only a system setting can mend a route.
enum class setting_fault : std::uint8_t { none, arp_flux, reverse_path_filter };

struct route_heartbeat {
  std::weak_ptr<const heartbeat_connection> connection;
  /// The interface that it is bound to, whose name may since have passed to another.
  unsigned interface_index = 0;
  std::uint32_t checked_session = 0;
};

/// A pairing that the connecting side tries to keep a lane on.
struct route {
  bool is_failing() const noexcept { return failing_since != never; }
  bool is_exclusive() const noexcept { return traits_of(ends.local.kind).exclusive_ends; }

  bool is_found_interface() const noexcept { return !was_given && !ways.empty(); }

  /// Of the interface that has the route's name now. Zero if there is none.
  [[gnu::cold]] unsigned interface_index() const noexcept {
    return ways.empty() ? 0 : ::if_nametoindex(ways.front().interface.c_str());
  }

  /// Whether both lead to one address of the peer.
  bool shares_address_with(const route& other) const noexcept {
    return std::ranges::any_of(ways, [&](const tcp_way& own) {
      return std::ranges::any_of(
          other.ways, [&](const tcp_way& each) { return each.to.host() == own.to.host(); });
    });
  }

  pairing ends;
  /// For TCP. A way with a port is an address that the user gave.
  std::vector<tcp_way> ways;
  bool was_given = false;
  /// For a given address: whether a lane between two interfaces has ever taken its place.
  bool was_replaced = false;
  bool offered = true;  // Whether both sides' latest endpoints include it.
  bool tried = false;
  bool opening = false;
  bool was_warned_of = false;
  /// While it has one, it is dialled only if no lane is left.
  setting_fault fault = setting_fault::none;
  time_point fault_found = never;
  /// When the failures began, if the last attempt was one.
  time_point failing_since = never;
  /// The one of `pairing::variants` to try next. Each session of the lane starts with the first,
  /// and once that has worked no other is tried.
  unsigned variant = 0;
  bool first_variant_works = false;
  bool prefers_spare_port = false;
  /// For TCP: the largest packets that cross, or zero while no smaller ones have been needed.
  unsigned mtu = 0;

  std::string last_failure;
  route_heartbeat heartbeat;
};

/// Opens the further connections of a channel, for lanes and for heartbeats.
class route_opener {
 public:
  /// `remote` is updated when the peer answers with a newer list.
  route_opener(connection& channel, peer_ports ports, remote_endpoints& remote)
      : channel_(&channel), ports_(ports), remote_(&remote) {}

  /// `ways` lead to the peer: the route's own if it is TCP, and otherwise any.
  [[gnu::cold]] task<> open_lane(route& path, std::vector<tcp_way> ways) {
    pairing ends = path.ends;  // The route's may change meanwhile.
    ends.variant = path.variant % ends.variants;
    const std::uint32_t session_id = ++last_session_id_;
    const session_reservation reserved(*channel_, session_id);
    const bool allowed = channel_->settings().lanes.allows(ends.local.kind, ends.local.name);
    record_writer request = request_for(purpose::lane, ends);
    request.put(session_id).put(static_cast<std::uint8_t>(allowed)).put(remote_->revision());
    unsigned mtu = ends.local.kind == control_kind ? path.mtu : least_mtu;
    joined accepted = co_await join(path, std::move(ways), request.data(), mtu);
    if (ends.local.kind == control_kind) path.mtu = mtu;
    const lane_reply reply = take_reply(accepted.reply);
    // The address may have come back on another interface. The lane is then that of another route.
    if (path.is_found_interface()) {
      ends.remote.name = reply.far_name;
      ends.remote.index = 0;
    }

    transport& kind = transport_for(channel_->loop(), ends.local.kind);
    result<std::unique_ptr<lane>> opened =
        co_await attempt(with_timeout(kind.dial(accepted.records, ends), handshake_limit));
    // Close gracefully, so that the handshake's last record, or its refusal, still arrives.
    if (accepted.records.socket()->is_open())
      set_abortive(accepted.records.socket()->get("dial"), false);
    if (!opened && opened.code() != errc::cancelled) {
      static_cast<void>(
          co_await attempt(with_timeout(accepted.records.refuse(opened.error()), refusal_limit)));
    }

    channel_->attach(session_id, std::move(opened).value(), ends, reply.may_carry, reply.far_name);
  }

  [[gnu::cold]] task<> open_heartbeat(route& path) {
    const record_writer request = request_for(purpose::heartbeat, path.ends);
    unsigned mtu = least_mtu;
    const unsigned index = path.interface_index();
    const joined accepted = co_await join(path, path.ways, request.data(), mtu);
    path.heartbeat = {channel_->heartbeats().add(accepted.records.socket()->release(),
                                                 heartbeat_role::active, accepted.path),
                      index};
  }

 private:
  static constexpr duration refusal_limit = std::chrono::milliseconds(400);
  static constexpr duration handshake_limit = std::chrono::seconds(5);

  struct joined {
    record_socket records;
    record_reader reply;
    tcp_path path;
  };

  struct lane_reply {
    bool may_carry = false;
    std::string far_name;
  };

  /// Only the channel's peer accepts its token, so a malformed reply ends the channel.
  [[gnu::cold]] lane_reply take_reply(record_reader& record) {
    try {
      lane_reply reply;
      reply.may_carry = record.get<std::uint8_t>("data flag", 1) != 0;
      reply.far_name = printable(record.get_text("endpoint name"));
      if (!record.at_end()) remote_->take(record.get_text("endpoints", limits::eager_message));
      return reply;
    } catch (const error& failure) {
      if (failure.code() == errc::protocol_error) channel_->protocol().reject(failure.what());
      throw;
    }
  }

  record_writer request_for(purpose what, const pairing& ends) const {
    record_writer request;
    request.put(what).put(channel_->token());
    write_endpoint(request, ends.local);
    write_endpoint(request, ends.remote);
    return request;
  }

  [[gnu::cold]] task<joined> join_at(const tcp_way& way, std::uint16_t port,
                                     const std::string& request, unsigned& mtu) {
    mtu_search search(*channel_, way, port);
    handshake handshaker = co_await with_timeout(search.run(mtu), handshake_limit);
    record_reader reply = co_await with_timeout(handshaker.send_request(request), handshake_limit);
    co_return joined{handshaker.records(), std::move(reply), handshaker.path()};
  }

  /// A firewall may pass only the listener's port, and the listener may have closed. So each way is
  /// tried at the port that worked last, and at the other if that one refuses. Silence is most
  /// often a dead cable, so after that the other port waits for the next attempt.
  ///
  /// `mtu` is as in `mtu_search::run`. A connection that carries no data asks for `least_mtu`.
  [[gnu::cold]] task<joined> join(route& path, std::vector<tcp_way> ways, std::string request,
                                  unsigned& mtu) {
    std::optional<error> first_failure;
    for (const tcp_way& way : ways) {
      const std::uint16_t listener = way.to.port() != 0 ? way.to.port() : ports_.listener;
      for (const bool spare : {path.prefers_spare_port, !path.prefers_spare_port}) {
        try {
          joined accepted = co_await join_at(way, spare ? ports_.spare : listener, request, mtu);
          path.prefers_spare_port = spare;
          const socket_address from = local_address_of(accepted.records.socket()->get("dial"));
          for (const std::uint16_t port : {listener, ports_.spare})
            channel_->heartbeats().add_address(way.interface, from, way.to.with_port(port));
          co_return accepted;
        } catch (const error& failure) {
          if (failure.code() == errc::cancelled) throw;
          // The listener's port may belong to another process by now, but the spare is the peer's.
          if (spare && failure.code() == errc::peer_lost)
            channel_->heartbeats().on_unknown_to_peer();
          if (!first_failure) first_failure = failure;
          if (failure.code() == errc::timed_out) break;
        }
      }
    }
    path.prefers_spare_port = !path.prefers_spare_port;
    throw first_failure.value_or(error(errc::no_lane, "no address leads to the peer"));
  }

  connection* channel_;
  peer_ports ports_;
  remote_endpoints* remote_;
  std::uint32_t last_session_id_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
