#pragma once

// The listener's side of channel set-up: it accepts channels, lanes and heartbeat connections.

#include <algorithm>
#include <list>
#include <map>
#include <memory>
#include <vector>

#include <usbrdma/channel/channel.hpp>
#include <usbrdma/channel/detail/heartbeat/query_server.hpp>
#include <usbrdma/channel/detail/setup/interface_listeners.hpp>
#include <usbrdma/channel/detail/setup/listen_sockets.hpp>
#include <usbrdma/channel/detail/setup/local_endpoints.hpp>
#include <usbrdma/channel/detail/setup/refusal_log.hpp>
#include <usbrdma/channel/detail/setup/route.hpp>
#include <usbrdma/io/detail/net/deferred_listen.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The accepting side of every handshake. It outlives its listener for as long as a channel that it
/// accepted does, with a spare port on which lanes can rejoin.
class channel_acceptor : public std::enable_shared_from_this<channel_acceptor>, immovable {
 public:
  static constexpr std::size_t max_backlog = 1024;

  channel_acceptor(event_loop& loop, channel_settings settings)
      : loop_(loop), settings_(std::move(settings)) {}

  event_loop& loop() const noexcept { return *loop_; }

  /// Starts to listen at `names`, until the last copy of the result is destroyed.
  std::shared_ptr<channel_acceptor> start(std::vector<host_and_port> names) {
    auto owner = share_until(shared_from_this(), [](channel_acceptor& last) {
      last.queries_.reset();
      if (last.held_event_) last.held_event_->release();
      last.spare_.close();
      last.spare_by_interface_.close();
      last.stop_->cancel();
    });
    owner_ = owner;
    resolving_ = deferred_listen::start(*loop_, std::move(names),
                                        [this](const auto& addresses) { listen_at(addresses); });
    return owner;
  }

  /// It blocks while names are still being resolved.
  const std::vector<socket_address>& addresses() const {
    if (resolving_) resolving_->finish();
    return primary_.addresses();
  }

  /// Takes no more channels, and resets those that nobody has accepted.
  void close() noexcept {
    closed_ = true;
    if (resolving_) resolving_->abandon();
    if (queries_) queries_->forget(query_server::port::primary);
    primary_.close();
    primary_by_interface_.close();
    backlog_.clear();
    arrived_.notify_all();
  }

  static task<channel> accept(std::shared_ptr<channel_acceptor> self) {
    if (self->closed_) throw error(errc::closed, "accept: the listener is closed");
    if (self->resolving_) co_await deferred_listen::await_finish(self->resolving_);
    if (self->closed_) throw cancellation("accept");
    while (self->backlog_.empty()) {
      co_await self->arrived_.wait("accept");
      if (self->closed_) throw cancellation("accept");
    }
    channel next = std::move(self->backlog_.front());
    self->backlog_.pop_front();
    co_return next;
  }

 private:
  static constexpr duration handshake_limit = std::chrono::seconds(5);
  static constexpr std::size_t max_joining = 512;

  /// Adds one to a counter until it is destroyed.
  class counted : immovable {
   public:
    explicit counted(std::size_t& count) : count_(&count) { ++count; }
    ~counted() { --*count_; }

   private:
    std::size_t* count_;
  };

  /// A channel that lanes can join, and the endpoints that its peer has been told of.
  struct joinable {
    std::shared_ptr<connection> state;
    local_endpoints here;
    bool with_interfaces;
  };

  static bool any_wildcard(const std::vector<socket_address>& addresses) {
    return std::ranges::any_of(addresses, &socket_address::is_wildcard);
  }

  // Cables often have only IPv6 link-local addresses, so a wildcard takes lanes of both families.
  listen_sockets open_spare(const std::vector<socket_address>& addresses) const {
    if (any_wildcard(addresses) && kernel_has_ipv6())
      return {*loop_, {socket_address()}, settings_.ports};
    std::vector<socket_address> hosts;
    for (const socket_address& address : addresses) {
      if (std::find(hosts.begin(), hosts.end(), address.with_port(0)) == hosts.end())
        hosts.push_back(address.with_port(0));
    }
    return {*loop_, hosts, settings_.ports};
  }

  void listen_at(const std::vector<socket_address>& addresses) {
    listen_sockets primary(*loop_, addresses, settings_.ports);
    descriptor event = descriptor::closed_on_fork(
        [] { return check(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "eventfd"); });
    spare_ = open_spare(addresses);
    primary_ = std::move(primary);
    held_event_ = std::make_shared<pollable>(*loop_, std::move(event));
    spawn(watch_held(shared_from_this()));
    for (const listen_sockets* listening : {&primary_, &spare_}) {
      for (const shared_socket& socket : listening->sockets())
        spawn(accept_loop(shared_from_this(), socket, listening == &primary_));
    }
    if (std::ranges::all_of(addresses, &socket_address::is_loopback)) return;
    descriptor changes = subscribe_to_links();
    if (!changes) return;  // Without netlink no interface can be listed, which `open` reports.
    // The first time it cannot wait: a SYN that the wrong socket has taken stays with it.
    listen_by_interface(outward_interfaces());
    spawn(watch_interfaces(shared_from_this(),
                           std::make_shared<pollable>(*loop_, std::move(changes))));
  }

  [[gnu::cold]] void listen_by_interface(const std::vector<network_interface>& interfaces) {
    std::vector<shared_socket> retired;
    for (const shared_socket& socket : primary_by_interface_.update(primary_, interfaces, retired))
      spawn(accept_loop(shared_from_this(), socket, true));
    for (const shared_socket& socket : spare_by_interface_.update(spare_, interfaces, retired))
      spawn(accept_loop(shared_from_this(), socket, false));
    if (queries_) {
      queries_->listen_at(primary_by_interface_.sockets_with(primary_),
                          spare_by_interface_.sockets_with(spare_));
    }
    for (const shared_socket& socket : retired) socket->release();
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): the frame keeps `self` alive.
  [[gnu::cold]] task<> watch_interfaces(std::shared_ptr<channel_acceptor> /*self*/,
                                        shared_socket changes) {
    for (;;) {
      try {
        co_await changes->ready(direction::in, "listing interfaces");
        co_await sleep(std::chrono::milliseconds(100));  // Changes come in bursts.
        take_link_changes(changes->get("listing interfaces"));
        const std::vector<network_interface> interfaces =
            co_await offload(&outward_interfaces, "listing interfaces");
        listen_by_interface(interfaces);
      } catch (const error& failure) {
        if (failure.code() == errc::cancelled) co_return;
        log(log_level::info, "cannot look for new interfaces to listen on: ", failure.what());
      }
    }
  }

  void spawn(task<> work) { loop_->spawn_background(std::move(work), stop_); }

  /// A listener that is bound to certain addresses offers no others.
  [[gnu::cold]] task<survey_result> survey(bool with_interfaces) {
    survey_result found =
        co_await loop_->service<endpoint_survey>().survey(settings_.lanes, with_interfaces);
    if (!any_wildcard(addresses())) control_transport::keep_addresses(found.endpoints, addresses());
    co_return found;
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): the frame keeps `self` alive.
  [[gnu::cold]] task<> accept_loop(std::shared_ptr<channel_acceptor> self, shared_socket listening,
                                   bool takes_channels) {
    while (listening->is_open()) {
      co_await pending_.make_room();
      duration pause{};
      try {
        shared_socket caller = co_await accept_socket(listening);
        spawn(serve(self, std::move(caller), takes_channels));
      } catch (const error& failure) {
        if (failure.code() == errc::cancelled || failure.code() == errc::closed) co_return;
        announce("a listener is turning connections away: ", failure.what());
        pause = std::chrono::milliseconds(100);
      }
      co_await sleep(pause);
    }
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): the frame keeps `self` alive.
  [[gnu::cold]] task<> serve(std::shared_ptr<channel_acceptor> /*self*/, shared_socket socket,
                             bool takes_channels) {
    handshake handshaker(socket, settings_.key);
    socket_address caller;  // Stays empty if it has hung up already.
    const result<> outcome = co_await attempt(handle_request(handshaker, takes_channels, caller));
    if (outcome || outcome.code() == errc::cancelled) co_return;
    refusals_.add(caller, outcome.error(), clock::now());
    if (socket->is_open())
      static_cast<void>(co_await attempt(
          with_timeout(handshaker.records().refuse(outcome.error()), handshake_limit)));
  }

  [[gnu::cold]] task<> handle_request(handshake& handshaker, bool takes_channels,
                                      socket_address& caller) {
    const shared_socket& socket = handshaker.records().socket();
    caller = remote_address_of(socket->get("accept"));
    std::optional<pending_handshakes::slot> slot(std::in_place, pending_, socket);
    const time_point deadline = clock::now() + handshake_limit;
    record_reader first = co_await with_timeout(handshaker.records().receive(), handshake_limit);
    if (const auto query = liveness_message::decode(first.data(), liveness_message::kind::query)) {
      co_await with_timeout(answer(*query, handshaker.records()), deadline - clock::now());
      co_return;
    }
    task<record_reader> rest = handshaker.receive_request_after(std::move(first));
    record_reader request = co_await with_timeout(std::move(rest), deadline - clock::now());
    slot.reset();
    const auto what = request.get<purpose>("purpose", purpose::heartbeat);
    if (what != purpose::open) {
      co_await with_timeout(join(handshaker, request, what), 2 * handshake_limit);
    } else if (takes_channels) {
      co_await with_timeout(open(handshaker, request), settings_.connect_timeout);
    } else {
      throw error(errc::connection_refused, "this port takes only the lanes of open channels");
    }
  }

  [[gnu::cold]] task<> answer(liveness_message query, record_socket& caller) {
    const auto found = channels_.find(query.channel);
    if (found == channels_.end()) co_return;
    const std::shared_ptr<connection> state = found->second->state;
    const std::optional<liveness_message> sent = state->heartbeats().answer(query);
    // A caller that gets no answer asks again.
    if (!sent || !sent->try_send(caller.socket()->get("accept"))) co_return;
    const record_reader reply = co_await caller.receive();
    const auto given = liveness_message::decode(reply.data(), liveness_message::kind::confirmation);
    if (given) state->heartbeats().on_confirmation(*given, *sent);
  }

  /// Serves the connections that the heartbeat thread accepted, as soon as the loop is back.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the frame keeps `self` alive.
  [[gnu::cold]] task<> watch_held(std::shared_ptr<channel_acceptor> /*self*/) {
    for (;;) {
      try {
        co_await held_event_->ready(direction::in, "accept");
        eventfd_t count = 0;
        ensure(::eventfd_read(held_event_->get("accept"), &count) == 0 || errno == EAGAIN,
               "the listener's eventfd is read");
        serve_held();
      } catch (const error& failure) {
        if (failure.code() == errc::cancelled) co_return;
        announce("a listener is turning connections away: ", failure.what());
      }
    }
  }

  [[gnu::cold]] void serve_held() {
    if (!queries_) return;
    for (const auto port : {query_server::port::primary, query_server::port::spare}) {
      for (descriptor& caller : queries_->take_held(port)) {
        set_option(caller.get(), IPPROTO_TCP, TCP_NODELAY, 1);
        spawn(serve(shared_from_this(), std::make_shared<pollable>(*loop_, std::move(caller)),
                    port == query_server::port::primary));
      }
    }
  }

  void check_takes_channels() const {
    if (closed_) throw error(errc::connection_refused, "the listener has closed");
    if (opening_ + backlog_.size() > max_backlog)
      throw error(errc::limit_exceeded, "1024 channels wait to be accepted");
  }

  [[gnu::cold]] task<> open(handshake& handshaker, record_reader& request) {
    const counted one_more(opening_);
    check_takes_channels();
    const shared_socket& socket = handshaker.records().socket();
    const socket_address far = remote_address_of(socket->get("accept"));
    const identity peer = identity::read(request);
    local_endpoints here(*loop_);
    survey_result found = co_await survey(!far.is_loopback());
    here.update(std::move(found));
    check_takes_channels();
    const auto state =
        make_guarded<connection>(loop_->lock(), *loop_, settings_, random_value<session_token>(),
                                 peer, handshaker.features(), far.text());
    channel opened = internal::make<channel>(state->make_owner());
    state->keep(owner_.lock());

    const auto entry = std::make_shared<joinable>(joinable{state, here, !far.is_loopback()});
    state->spawn(watch_channel(shared_from_this(), entry));
    record_writer reply;
    identity{settings_.id, settings_.peer_timeout}.write(reply);
    const peer_ports ports{local_address_of(socket->get("accept")).port(),
                           spare_.addresses().front().port()};
    reply.put(state->token()).put(ports).put(here.encode());
    co_await handshaker.reply(reply);

    co_await handshaker.records().receive();
    const auto unproven = [](const lane_record& lane) {
      return lane.session_id != 0 && !lane.proven;
    };
    for (int waits = 0; waits < 100 && std::ranges::any_of(state->lanes().all(), unproven);
         ++waits) {
      co_await wait_for(state->changed(), std::chrono::milliseconds(5));
    }
    check_takes_channels();
    const record_writer ready;
    co_await handshaker.records().send(ready);
    state->heartbeats().add(socket->release(), heartbeat_role::standby, handshaker.path());
    state->establish();
    here.warn_of_faults(*state, duration::zero());
    if (closed_) co_return;
    backlog_.push_back(std::move(opened));
    arrived_.notify_all();
  }

  /// Surveys this side's endpoints again, and tells the peer if they have changed.
  [[gnu::cold]] task<> refresh(joinable& entry) {
    survey_result found = co_await survey(entry.with_interfaces);
    if (!entry.here.update(std::move(found)) || entry.state->has_ended()) co_return;
    const std::string note = entry.here.encode();
    entry.state->protocol().send_note(std::as_bytes(std::span(note)));
  }

  /// Keeps a channel in `channels_`, so that lanes can join it, and tells its peer of new
  /// endpoints.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): the frame keeps `self` alive.
  [[gnu::cold]] task<> watch_channel(std::shared_ptr<channel_acceptor> /*self*/,
                                     std::shared_ptr<joinable> entry) {
    const std::shared_ptr<connection>& state = entry->state;
    channels_[state->token().channel] = entry;
    if (!queries_) {
      queries_.emplace(*loop_, held_event_->get("accept"),
                       primary_by_interface_.sockets_with(primary_),
                       spare_by_interface_.sockets_with(spare_));
    }
    queries_->add_channel(state->heartbeats().key(), state->heartbeats().activity());
    for (;;) {
      try {
        co_await sleep(device_monitor::period);
        if (entry->here.needs_survey()) co_await refresh(*entry);
        entry->here.warn_of_faults(*state, cable_settling_time);
      } catch (const std::system_error& failure) {
        if (failure.code() == errc::cancelled) break;
        log(log_level::info, "cannot look for new lanes to ", state->peer_name(), ": ",
            failure.what());
      }
    }
    channels_.erase(state->token().channel);
    if (queries_) queries_->remove_channel(state->token());
  }

  /// This side's end of a lane that the peer asks for.
  [[gnu::cold]] task<endpoint> find_end(joinable& entry, const endpoint& named,
                                        shared_socket socket) {
    if (named.kind == control_kind && named.name.empty()) {
      auto find = [own = local_address_of(socket->get("accept"))] { return interface_with(own); };
      std::string interface = co_await offload(std::move(find), "listing interfaces");
      if (settings_.lanes.confines_to(interface))
        interface = control_transport::keep_to_arrival(socket->get("accept"), interface);
      co_return control_transport::dialled_endpoint(interface, named.index);
    }
    co_await refresh(entry);
    if (named.kind == control_kind)
      co_return control_transport::take_end(socket->get("accept"), entry.here.all(), named.name);
    for (const endpoint& end : entry.here.all()) {
      if (same_place(end, named)) co_return end;
    }
    throw error(errc::no_lane, concat("it has no ", lane_name(named), " now"));
  }

  [[gnu::cold]] task<> join(handshake& handshaker, record_reader& request, purpose what) {
    const counted one_more(joining_);
    if (joining_ > max_joining) throw error(errc::limit_exceeded, "too many lanes are opening");
    const auto token = request.get<session_token>("ticket");
    const auto found = channels_.find(token.channel);
    if (found == channels_.end() || !found->second->state->token().has_same_secret(token))
      throw error(errc::peer_lost, "it has no such channel");
    const std::shared_ptr<joinable> entry = found->second;
    const std::shared_ptr<connection>& state = entry->state;
    const shared_socket& socket = handshaker.records().socket();
    pairing ends;
    ends.remote = read_endpoint(request);
    const endpoint named = read_endpoint(request);
    ends.local = co_await find_end(*entry, named, socket);
    if (ends.remote.kind != ends.local.kind)
      throw record_reader::bad("lane kind", "differs between the two ends");
    record_writer reply;
    if (what == purpose::heartbeat) {
      co_await handshaker.reply(reply);
      set_abortive(socket->get("accept"), true);
      state->heartbeats().add(socket->release(), heartbeat_role::active, handshaker.path());
      co_return;
    }
    const auto session_id = request.get<std::uint32_t>("link");
    const session_reservation reserved(*state, session_id);
    const bool may_carry = request.get<std::uint8_t>("data flag", 1) != 0 &&
                           settings_.lanes.allows(ends.local.kind, ends.local.name);
    reply.put(static_cast<std::uint8_t>(may_carry)).put(ends.local.name);
    // The first release sends no revision. It goes on dialling an interface's old name beside the
    // new one, and each of the two lanes would replace the other.
    if (request.at_end() && !named.name.empty() && named.name != ends.local.name)
      throw error(errc::no_lane, concat("it has no ", lane_name(named), " now"));
    // A note would need a lane to arrive by.
    if (!request.at_end() && request.get<std::uint32_t>("revision") != entry->here.revision())
      reply.put(entry->here.encode());
    // The peer dials only a lane that it has given up. The new one needs the old one's end, if
    // that is exclusive.
    const lane_record* earlier = state->lanes().find(ends);
    if (earlier != nullptr && earlier->session_id < session_id &&
        traits_of(ends.local.kind).exclusive_ends) {
      state->protocol().fail_session(earlier->session_id, "the peer has replaced it");
    }
    co_await handshaker.reply(reply);
    std::unique_ptr<lane> carrier =
        co_await transport_for(*loop_, ends.local.kind).answer(handshaker.records(), ends);
    state->attach(session_id, std::move(carrier), ends, may_carry, ends.remote.name);
  }

  loop_ref loop_;
  channel_settings settings_;
  std::shared_ptr<deferred_listen> resolving_;
  listen_sockets primary_;
  listen_sockets spare_;
  interface_listeners primary_by_interface_{interface_listeners::callers::anywhere};
  interface_listeners spare_by_interface_{interface_listeners::callers::on_link};
  std::shared_ptr<cancel_source> stop_ = loop_->make_background_stop();
  std::weak_ptr<channel_acceptor> owner_;
  pending_handshakes pending_;
  refusal_log refusals_;
  std::size_t opening_ = 0;
  std::size_t joining_ = 0;
  std::map<std::uint64_t, std::shared_ptr<joinable>> channels_;
  shared_socket held_event_;
  std::optional<query_server> queries_;  // After the two above, to which it refers.
  std::list<channel> backlog_;
  signal arrived_;
  bool closed_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
