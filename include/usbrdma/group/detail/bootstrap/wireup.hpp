#pragma once

// Wireup: exchanges addresses, connects every pair of ranks that it can, and measures the links.

#include <optional>
#include <string>
#include <vector>

#include <usbrdma/core/when.hpp>
#include <usbrdma/group/detail/bootstrap/bootstrap.hpp>
#include <usbrdma/group/detail/bootstrap/link_probe.hpp>
#include <usbrdma/group/detail/bootstrap/rank_info.hpp>
#include <usbrdma/group/detail/communicator.hpp>
#include <usbrdma/lanes/record_socket.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

inline rank_location own_location() {
  const std::string host = own_host_name();
  return {host, own_process_name(), machine_identity(host)};
}

class wireup : immovable {
 public:
  static constexpr int rounds = 3;

  wireup(context& owner, const join_settings& self, rank_location where)
      : owner_(&owner), self_(&self), channels_(self.size), problems_(self.size) {
    own_.where = std::move(where);
    own_.id = self.channel.id;
    own_.join_id = random_value<std::uint64_t>();
  }

  const rank_info& own() const noexcept { return own_; }

  task<> run(rendezvous& tree) {
    own_.local = self_->local;
    const std::string address = self_->local ? "127.0.0.1:0" : wildcard_address(0);
    listener listening =
        listen_avoiding(*owner_, std::span(&address, 1), self_->channel, self_->port_numbers());
    own_.port = parse_address(listening.addresses().at(0)).port;
    co_await tree.resolve_coordinator();
    if (!self_->local) describe_networks(tree.coordinator());

    per_rank<std::string> contributions = co_await tree.all_gather(own_.encode());
    for (std::string& contribution : contributions) {
      infos_.push_back(rank_info::decode(std::move(contribution)));
    }
    // A rank that keeps to loopback may still have to dial another machine.
    if (self_->local && !std::ranges::all_of(infos_, &rank_info::local)) {
      interfaces_ = useful_interfaces();
    }

    const environment* env = co_await this_environment{};
    nursery tasks(*env);
    tasks.start(accept_peers(listening, tasks), nullptr);
    tasks.start(connect_all(tree, tasks), nullptr);
    co_await tasks.join();
    if (env->stop->cancelled()) throw cancellation("join");

    std::string measured = co_await measure_all();
    contributions = co_await tree.all_gather(std::move(measured));
    map_ = assemble(contributions);
  }

  /// The results of `run`.
  topology take_map() { return std::move(map_).value(); }  // NOLINT(*-unchecked-optional-access)
  channel_table take_channels() noexcept { return std::move(channels_); }

  per_rank<std::string> ids() const {
    per_rank<std::string> all;
    for (const rank_info& each : infos_) all.push_back(each.id);
    return all;
  }

 private:
  /// The first message on a channel, which shows that both ends belong to the same bootstrap.
  struct hello_message {
    std::uint64_t from;
    std::uint64_t to;
  };

  /// A tag space that no group uses: see `split_context`.
  static constexpr std::uint32_t forming_space = 2;
  static constexpr std::size_t max_candidates = 32;

  void describe_networks(const std::vector<socket_address>& coordinator) {
    interfaces_ = useful_interfaces();
    for (const network_interface& each : interfaces_) {
      own_.subnets.insert(own_.subnets.end(), each.subnets.begin(), each.subnets.end());
    }
    own_.subnets.resize(std::min(own_.subnets.size(), max_subnets));
    for (const socket_address& address : coordinator) {
      const std::optional<socket_address> source = source_toward(address);
      if (!source || source->is_loopback() || source->is_link_local()) continue;
      own_.routed = source->host();
      // An address that this machine has itself, as a container bridge's, shows no route.
      if (source->host() != address.host()) return;
    }
  }

  std::string title(int rank) const { return rank_title(rank, infos_[rank].where.name); }

  bool shares_machine(int rank) const { return infos_[rank].where.machine == own_.where.machine; }

  /// The higher rank dials, unless only the other way round can work.
  bool dials(int from, int to) const {
    return infos_[from].local != infos_[to].local ? infos_[from].local : from > to;
  }

  std::vector<socket_address> candidates(int rank, const rendezvous& tree) const {
    const rank_info& peer = infos_[rank];
    if (shares_machine(rank)) return look_up({"127.0.0.1", peer.port}, true);
    if (peer.local) return {};
    std::vector<socket_address> found = neighbouring(interfaces_, peer.subnets, peer.port);
    found.resize(std::min(found.size(), max_candidates));
    // Where routers join the machines, the addresses that the bootstrap uses are the best guess. A
    // route whose source address differs from that of our route to the coordinator is only a
    // default route, and does not reach the peer.
    const bool parent = tree.is_at_coordinator(rank, peer);
    std::vector<socket_address> guesses{{peer.routed, 0}};
    if (parent) guesses = tree.coordinator();
    for (const socket_address& guess : guesses) {
      const socket_address address = guess.with_port(peer.port);
      const bool known = std::find(found.begin(), found.end(), address) != found.end();
      if (known || address.is_wildcard() || address.is_loopback()) continue;
      const std::optional<socket_address> source = source_toward(address);
      const bool any_route = parent || own_.routed == socket_address::octets{};
      if (source && (any_route || source->host() == own_.routed)) found.push_back(address);
    }
    return found;
  }

  task<> dial(int rank, const rendezvous& tree) {
    const std::vector<socket_address> addresses = candidates(rank, tree);
    std::string& problem = problems_[self_->rank][rank];
    if (addresses.empty()) {
      problem = "they share no cable or network, and no route joins them";
      co_return;
    }
    try {
      channel link = co_await connect_to_rank(*owner_, addresses, self_->channel, infos_[rank].id);
      channel forming = in_space(link, forming_space);
      const hello_message hello{own_.join_id, infos_[rank].join_id};
      co_await forming.send_value(hello);
      channels_[rank] = std::move(link);
    } catch (const error& failure) {
      if (failure.code() == errc::cancelled) throw;
      problem = std::string(failure.what()).substr(0, longest_problem);
      // Link-local addresses are tried on every cable, and most are on another.
      log(addresses[0].is_link_local() ? log_level::info : log_level::warn, title(self_->rank),
          " has no link to ", title(rank), ": ", problem);
    }
  }

  // Dials one rank at a time. Local handshakes are limited by the processors, so hundreds at once
  // would all time out.
  task<> dial_within_machine(const rendezvous& tree) {
    for (int step = 1; step < self_->size; ++step) {
      const int rank = (self_->rank + self_->size - step) % self_->size;
      if (dials(self_->rank, rank) && shares_machine(rank)) co_await dial(rank, tree);
    }
  }

  task<> accept_peers(listener& listening, nursery& tasks) {
    for (;;) {
      channel link = co_await listening.accept();
      tasks.start(identify(std::move(link)), nullptr);
    }
  }

  task<> identify(channel link) {
    channel forming = in_space(link, forming_space);
    hello_message hello{};
    try {
      hello = co_await forming.recv_value<hello_message>();
    } catch (const error&) {
      co_return;  // If the caller is one of our ranks, the bootstrap reports its failure.
    }
    if (hello.to != own_.join_id) co_return;
    for (int rank = 0; rank < self_->size; ++rank) {
      if (infos_[rank].join_id != hello.from || channels_[rank]) continue;
      channels_[rank] = std::move(link);
      accepted_.notify_all();
      co_return;
    }
  }

  task<> connect_all(rendezvous& tree, nursery& tasks) {
    const int self = self_->rank;
    for (per_rank<std::string>& row : problems_) row = per_rank<std::string>(self_->size);
    std::vector<task<>> calls;
    calls.push_back(dial_within_machine(tree));
    for (int rank = 0; rank < self_->size; ++rank) {
      if (dials(self, rank) && !shares_machine(rank)) calls.push_back(dial(rank, tree));
    }
    co_await when_all(std::move(calls));

    record_writer outcome;
    for (const std::string& problem : problems_[self]) outcome.put(problem);
    per_rank<std::string> contributions = co_await tree.all_gather(outcome.data());
    for (int from = 0; from < self_->size; ++from) {
      record_reader fields(std::move(contributions[from]));
      for (int to = 0; to < self_->size; ++to) {
        const std::string problem = printable(fields.get_text("problem", longest_problem));
        if (dials(from, to)) problems_[from][to] = problems_[to][from] = problem;
      }
    }
    for (int rank = 0; rank < self_->size; ++rank) {
      while (rank != self && problems_[self][rank].empty() && !channels_[rank]) {
        co_await accepted_.wait();
      }
    }
    tasks.stop().cancel();
  }

  // In each turn the ranks pair off, so that no port carries two measurements at once.
  task<std::string> measure_all() {
    const int ranks = self_->size;
    link_probe probe(*owner_);
    per_rank<link_info> links(ranks);
    for (int turn = 0; turn < ranks; ++turn) {
      const int partner = (turn + ranks - self_->rank) % ranks;
      if (std::optional<channel>& link = channels_[partner]) {
        links[partner] = co_await measure(probe, *link, partner);
      }
    }
    record_writer fields;
    for (const link_info& link : links) put_link(fields, link);
    co_return fields.data();
  }

  task<link_info> measure(link_probe& probe, channel& link, int partner) {
    channel forming = in_space(link, forming_space);
    link_probe::measurement found;
    try {
      if (self_->rank > partner) {
        found = co_await probe.follow(forming);
      } else if (shares_machine(partner)) {
        // No route depends on this figure, and many ranks have many such links.
        found = co_await probe.lead(forming, self_->probe_time / (4 * self_->size), 1);
      } else {
        found = co_await probe.lead(forming, self_->probe_time, 3);
      }
    } catch (const error& failure) {
      if (failure.code() != errc::peer_lost) throw;
      throw error(errc::peer_lost, concat(title(partner), " was lost while the group formed"));
    }
    link_info info;
    info.lanes = link.lanes();
    info.rate = static_cast<double>(found.bytes_per_second);
    info.round_trip = std::chrono::nanoseconds(found.round_trip_nanoseconds);
    co_return info;
  }

  topology assemble(per_rank<std::string>& contributions) const {
    per_rank<rank_location> locations;
    per_rank<per_rank<link_info>> links(self_->size);
    for (int from = 0; from < self_->size; ++from) {
      locations.push_back(infos_[from].where);
      record_reader fields(std::move(contributions[from]));
      for (int to = 0; to < self_->size; ++to) {
        link_info& link = links[from].emplace_back(get_link(fields));
        link.problem = problems_[from][to];
        const bool expected = from != to && link.problem.empty();
        if (link.lanes.empty() == expected) throw record_reader::bad("lanes", "denies a link");
        // Both ends report one measurement, and routes rely on a link being alike both ways.
        if (to < from && link.rate != links[to][from].rate) {
          throw error(errc::protocol_error, concat(title(to), " and ", title(from),
                                                   " report different rates for their link"));
        }
      }
    }
    return internal::make<topology>(std::move(locations), std::move(links));
  }

  context* owner_;
  const join_settings* self_;
  rank_info own_;
  std::vector<network_interface> interfaces_;
  per_rank<rank_info> infos_;
  channel_table channels_;
  per_rank<per_rank<std::string>> problems_;  // Why two ranks have no link.
  signal accepted_;
  std::optional<topology> map_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
