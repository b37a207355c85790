#pragma once

#include <array>
#include <deque>

#include "protocol/sim/flow.hpp"
#include "protocol/sim/network.hpp"
#include "protocol/sim/window.hpp"

namespace sim {

/// One run of one channel: traffic with faults, then a phase without faults in which everything
/// must finish. Each seed also chooses how much there is of everything, so that rare mixtures come
/// up.
class run : immovable {
 public:
  run(std::uint64_t seed, tally& counts, bool tracing) : world_(seed, counts, tracing) {
    network_.connect(hosts_[0], hosts_[1]);
    network_.follow_up_faults = odds(3, 12);
    for (host& from : hosts_) {
      for (const std::size_t largest : {std::size_t{300}, medium_, large_}) {
        const auto how = static_cast<flow::mode>(rng().below(3));
        flows_.emplace_back(world_, memory_, from, other(from), flows_.size() % 3, largest, how);
      }
    }
  }

  /// Returns a number that depends on all that happened.
  std::uint64_t play() {
    if (!rng().one_in(4)) world_.run_for(50ms);
    if (rng().one_in(24)) flood();
    run_with_faults();
    switch (rng().below(12)) {
      case 0:
      case 1: close_during_faults(); break;
      case 2: reset_during_faults(); break;
      case 3: cut_for_good(); break;
      default: heal();
    }
    for (window& each : windows_) each.evict();
    for (host& each : hosts_) each.reset();
    memory_.check_canaries();
    return rng().next();
  }

 private:
  random_source& rng() noexcept { return world_.rng; }
  host& other(const host& one) noexcept { return hosts_.at(1 - one.side); }

  /// An argument for `one_in`. It is sometimes 0, which means never.
  std::uint64_t odds(std::uint64_t least, std::uint64_t most) {
    return rng().one_in(5) ? 0 : rng().spread(least, most);
  }

  /// Sends so much on one tag, which nobody reads, that it runs out of every kind of credit.
  void flood() {
    world_.count("floods");
    host& from = hosts_.at(rng().below(2));
    const std::size_t largest = rng().spread(16, limits::eager_block);
    flow& unread =
        flows_.emplace_back(world_, memory_, from, other(from), 3, largest, flow::mode::pipelined);
    const std::size_t count = limits::eager_blocks + limits::offers + rng().spread(1, 512);
    for (std::size_t i = 0; i < count; ++i) unread.send(rng().one_in(count - i < 16 ? 2 : 1000));
  }

  void run_with_faults() {
    const std::uint64_t actions = rng().spread(32, 255);
    const duration longest_gap = rng().spread(10us, duration(8s) / actions);
    const std::size_t budget = memory_.used() + std::max(std::size_t{6} << 20, 12 * large_);
    for (std::uint64_t i = 0; i < actions && memory_.used() + promised_ < budget; ++i) {
      act();
      if (rng().one_in(faults_))
        world_.after(rng().spread(1us, 10ms), [this] { network_.inject_fault(); });
      if (rng().one_in(2)) world_.run_for(rng().spread(1us, longest_gap));
    }
    if (rng().one_in(2)) world_.run_for(rng().spread(1ms, 200ms));
  }

  void act() {
    const bool cancel = rng().one_in(cancels_);
    if (rng().one_in(one_sided_)) return act_on_a_grant(cancel);
    // Large messages have the most states, so the last flow of each host gets more than its share.
    flow& chosen = flows_[rng().one_in(3) ? 2 + (3 * rng().below(2)) : rng().below(flows_.size())];
    const std::uint64_t what = rng().below(16);
    if (what < 8 && !chosen.receiver().is_away()) chosen.receive(cancel);
    if (chosen.sender().is_away()) return;
    if (what >= 3 && what < 14) {
      chosen.send(cancel);
      promised_ += chosen.largest();
    }
    if (what == 14) chosen.flush(cancel);
  }

  void act_on_a_grant(bool cancel) {
    const std::uint64_t what = rng().below(16);
    if (windows_.empty() || what == 0) {
      host& owner = hosts_.at(rng().below(2));
      if (!owner.is_away())
        windows_.emplace_back(world_, memory_, owner, other(owner),
                              rng().spread(large_ / 16, large_));
      return;
    }
    window& chosen = windows_[windows_.size() - 1 - rng().spread(0, windows_.size() - 1)];
    // Only a cancellation that the peer leaves unanswered has to take a write back by force.
    if (what > 2 && cancel && rng().one_in(4)) network_.pause_past_grace(chosen.owner());
    if (what > 2 && !chosen.user().is_away()) chosen.use(cancel);
    if (what == 1 && !chosen.owner().is_away()) chosen.revoke();
    if (what == 2 && !chosen.owner().is_away() && rng().one_in(2)) chosen.evict();
  }

  void wait_for_the_loops() {
    while (hosts_[0].is_away() || hosts_[1].is_away()) {
      world_.injecting_faults = false;
      world_.run_for(10ms);
    }
  }

  /// One tag at a time, and a flooded one last, since a tag that nobody reads must block no other.
  void drain(duration limit) {
    for (flow& each : flows_)
      world_.run_until([&] { return each.drain(); }, limit, "messages do not arrive");
  }

  void finish_operations(duration limit) {
    world_.run_until([&] { return hosts_[0].pending() + hosts_[1].pending() == 0; }, limit,
                     "an operation does not complete");
  }

  void finish_channel(duration limit) {
    world_.run_until([&] { return hosts_[0].has_ended() && hosts_[1].has_ended(); }, limit,
                     "the channel does not end");
    drain(1s);
    finish_operations(1s);
  }

  void heal() {
    world_.trace("the faults are over");
    world_.count("endings: healed");
    world_.injecting_faults = false;
    wait_for_the_loops();
    drain(4 * peer_timeout);
    for (flow& each : flows_) each.cancel_receives();
    for (flow& each : flows_) each.flush(false);
    finish_operations(2 * peer_timeout);
    world_.run_until([&] { return network_.is_whole(); }, peer_timeout, "a lane does not rejoin");
    for (const flow& each : flows_) each.check_delivery(true);
    for (window& each : windows_) each.revoke();
    finish_operations(1s);

    const operation& closing = close(hosts_.at(rng().below(2)));
    finish_channel(peer_timeout);
    world_.check(closing.outcome == success, "a close failed on a sound channel");
    for (const host& each : hosts_)
      world_.check(each.state().failure() == errc::closed, "a close looked like a lost peer");
  }

  operation& close(host& side) {
    world_.may_end = true;
    return side.submit(params_for(request_params::kind::close), nullptr, [](const operation&) {});
  }

  void close_during_faults() {
    world_.count("endings: closed during faults");
    wait_for_the_loops();
    host& first = hosts_.at(rng().below(2));
    operation& closing = close(first);
    if (rng().one_in(8)) first.cancel_later(closing);
    if (rng().one_in(2)) network_.inject_fault();
    for (std::uint64_t actions = rng().below(8); actions > 0; --actions) {
      world_.run_for(rng().spread(1us, 10ms));
      act();
    }
    if (rng().one_in(4) && !other(first).is_away()) close(other(first));
    world_.injecting_faults = false;
    finish_channel(2 * peer_timeout);
    for (const flow& each : flows_)
      each.check_delivery(&each.sender() == &first && closing.outcome == success);
  }

  void reset_during_faults() {
    world_.count("endings: reset");
    wait_for_the_loops();
    world_.may_end = true;
    host& first = hosts_.at(rng().below(2));
    first.reset();
    world_.injecting_faults = false;
    finish_channel(1s);
    check_lost(other(first));
  }

  void cut_for_good() {
    world_.count("endings: cut off");
    wait_for_the_loops();
    world_.injecting_faults = false;
    world_.may_end = true;
    network_.cut_for_good();
    finish_channel(peer_timeout + 1s);
    for (const host& each : hosts_) check_lost(each);
  }

  void check_lost(const host& survivor) {
    world_.check(survivor.state().failure() == errc::peer_lost, "a lost peer was not reported");
    for (const flow& each : flows_) each.check_delivery(false);
  }

  stage world_;
  user_memory memory_{world_};
  network network_{world_, memory_};
  std::array<host, 2> hosts_{host(world_, 0), host(world_, 1)};
  std::deque<flow> flows_;
  std::deque<window> windows_;

  std::size_t large_ = rng().spread(40 << 10, rng().one_in(64) ? user_memory::largest : 256 << 10);
  std::size_t medium_ = (rng().one_in(3) ? limits::long_message : limits::eager_message) + 4096;
  std::uint64_t faults_ = odds(1, 15);
  std::uint64_t cancels_ = odds(1, 7);
  std::uint64_t one_sided_ = odds(2, 7);
  std::size_t promised_ = 0;  // The buffers that the sends so far may yet need, to be received.
};

}  // namespace sim
