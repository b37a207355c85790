#pragma once

// How one rank finds a first connection to another. The channel then finds the other lanes itself.

#include <fcntl.h>
#include <net/if.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <usbrdma/channel/connect.hpp>
#include <usbrdma/channel/listener.hpp>
#include <usbrdma/group/detail/waiting.hpp>
#include <usbrdma/io/detail/net/interfaces.hpp>
#include <usbrdma/io/detail/net/tcp.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Whether this is an IPv6 link-local address, which does not identify the cable that it is on.
inline bool is_scoped(const subnet& network) noexcept {
  return !network.address().is_v4() && network.address().is_link_local();
}

/// This machine's interfaces. An interface keeps its scoped addresses only if it has no others.
inline std::vector<network_interface> useful_interfaces() {
  std::vector<network_interface> all = list_interfaces();
  for (network_interface& each : all) {
    if (!std::ranges::all_of(each.subnets, is_scoped)) std::erase_if(each.subnets, is_scoped);
  }
  return all;
}

/// The addresses among `theirs` that may lie on a link of ours, the likeliest first.
inline std::vector<socket_address> neighbouring(std::span<const network_interface> ours,
                                                std::span<const subnet> theirs,
                                                std::uint16_t port) {
  std::vector<socket_address> found;
  for (const bool scoped : {false, true}) {
    for (const subnet& far : theirs) {
      // Container bridges have the same address on every machine.
      const auto owns = [&far](const network_interface& near) { return near.owns(far.host); };
      if (is_scoped(far) != scoped || std::ranges::any_of(ours, owns)) continue;
      for (const network_interface& near : ours) {
        const auto covers = [&far](const subnet& own) { return own.contains(far.host); };
        if (std::ranges::none_of(near.subnets, covers)) continue;
        const socket_address address(far.host, port,
                                     scoped ? ::if_nametoindex(near.name.c_str()) : 0);
        if (std::ranges::count(found, address) == 0) found.push_back(address);
      }
    }
  }
  return found;
}

/// The address from which this machine would reach `target`, if it can. Nothing is sent.
inline std::optional<socket_address> source_toward(const socket_address& target) {
  const descriptor probe(::socket(target.family(), SOCK_DGRAM | SOCK_CLOEXEC, 0));
  socket_address::native native = target.to_native();
  if (!probe || ::connect(probe.get(), native.get(), native.size) != 0) return std::nullopt;
  return local_address_of(probe.get());
}

/// A text that is equal for processes that share a kernel and a network namespace.
inline std::string machine_identity(std::string_view host_name) {
  std::array<char, 64> boot{};
  const descriptor file(::open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC));
  const bool known = file && ::read(file.get(), boot.data(), boot.size() - 1) > 0;
  struct stat network{};
  if (::stat("/proc/thread-self/ns/net", &network) != 0) network.st_ino = 0;
  return concat(known ? trim(boot.data()) : host_name, "/", network.st_ino);
}

/// Listens on every interface, with IPv6 too where the kernel has it.
inline listener listen_everywhere(context& owner, std::uint16_t port,
                                  const channel_options& options) {
  const descriptor probe(::socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0));
  return listen(owner, concat(probe ? "[::]:" : "0.0.0.0:", port), options);
}

/// Whether `failure` is the peer's own answer, which would be the same at any of its addresses.
inline bool is_refusal(const error& failure) {
  return failure.code() == errc::no_lane || failure.code() == errc::authentication_failed ||
         failure.code() == errc::version_mismatch || failure.code() == errc::invalid_argument;
}

/// Tries several addresses of one peer. Each attempt starts when the earlier ones have failed, or
/// after `attempt_delay`.
class address_racer : immovable {
 public:
  /// If `peer_id` is not empty, a process that answers with another id counts as a failed attempt.
  address_racer(context& owner, const channel_options& options, std::string peer_id = {})
      : owner_(&owner), options_(&options), peer_id_(std::move(peer_id)) {}

  task<channel> run(std::span<const socket_address> addresses) {
    ensure(!addresses.empty(), "there is an address to try");
    const environment* env = co_await this_environment{};
    nursery attempts(*env);
    attempts.start(start_all(addresses, attempts), nullptr);
    co_await attempts.join();
    if (winner_) co_return std::move(*winner_);
    if (env->stop->cancelled() || !failure_) throw cancellation("connect");
    throw error(*failure_);
  }

 private:
  static constexpr std::chrono::milliseconds attempt_delay{200};

  task<> start_all(std::span<const socket_address> addresses, nursery& attempts) {
    for (const socket_address& address : addresses) {
      ++running_;
      attempts.start(run_one(address.text(), attempts), nullptr);
      co_await wait_until(changed_, [this] { return running_ == 0; }, clock::now() + attempt_delay);
      if (attempts.stop().cancelled()) break;
    }
  }

  task<> run_one(std::string address, nursery& attempts) {
    try {
      channel link = co_await connect(*owner_, address, *options_);
      if (!peer_id_.empty() && link.peer_id() != peer_id_) {
        throw error(errc::connection_refused, concat(address, " belongs to ", link.peer_id()));
      }
      if (!winner_) winner_ = std::move(link);
      attempts.stop().cancel();
    } catch (const error& failure) {
      if (!failure_ || is_refusal(failure)) failure_ = failure;
      if (is_refusal(failure)) attempts.stop().cancel();
    }
    --running_;
    changed_.notify_all();
  }

  context* owner_;
  const channel_options* options_;
  std::string peer_id_;
  int running_ = 0;
  signal changed_;
  std::optional<channel> winner_;
  std::optional<error> failure_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
