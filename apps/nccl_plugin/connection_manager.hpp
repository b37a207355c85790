#pragma once

// Keeps one channel to each other process, whichever side dialled it. It runs on the plugin's loop.

#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include <usbrdma/channel/listener.hpp>

#include "handle.hpp"
#include "peer.hpp"

namespace nccl {

/// The timeout of each step of making a channel. An inference engine that is starting keeps its
/// machine very busy.
inline constexpr std::chrono::seconds setup_timeout{30};

class connection_manager {
 public:
  connection_manager(ur::context& ctx, ur::channel_options options, std::uint64_t process_id,
                     accept_queues& listeners)
      : ctx_(&ctx), options_(std::move(options)), process_id_(process_id), listeners_(&listeners) {}

  /// Accepts channels from other processes for ever. Nothing else may be called before this has
  /// started.
  ur::task<> run(ur::listener& listening) {
    auto accept_all = [&](ur::scope& tasks) -> ur::task<> {
      tasks_ = &tasks;
      for (;;) {
        ur::channel incoming = co_await listening.accept();
        tasks.spawn(set_up_accepted(std::move(incoming)));
      }
    };
    co_await ur::with_scope(accept_all);
  }

  ur::task<> flush_all() {
    std::vector<ur::task<>> flushes;
    flushes.reserve(peers_.size());
    for (const auto& [process_id, other] : peers_) flushes.push_back(other->flush());
    co_await ur::when_all(std::move(flushes));
  }

  /// Starts to connect `sender`, which later becomes either opened or failed.
  void connect(const shared_connection& sender, const handle& target) {
    if (const auto known = peers_.find(target.process_id()); known != peers_.end()) {
      return known->second->open(sender, target.listener());
    }
    std::vector<pending_connect>& queue = waiting_[target.process_id()];
    queue.push_back({sender, target.listener()});
    if (queue.size() == 1) tasks_->spawn(connect_to_process(target));
  }

 private:
  struct pending_connect {
    shared_connection sender;
    std::uint64_t listener;
  };

  struct hello_message {
    std::uint64_t version;
    std::uint64_t process_id;
  };

  ur::task<> set_up_accepted(ur::channel channel) {
    try {
      co_await exchange_hellos(std::move(channel), std::nullopt);
    } catch (const std::exception& failure) {
      inform(std::string("turned a caller away: ") + failure.what());
    }
  }

  ur::task<> connect_to_process(handle target) {
    try {
      ur::channel channel = co_await dial(target);
      co_await exchange_hellos(std::move(channel), target.process_id());
      // If the peer chose the channel that it dialled, wait for that channel to be set up.
      const auto deadline = std::chrono::steady_clock::now() + setup_timeout;
      while (waiting_.contains(target.process_id())) {
        if (std::chrono::steady_clock::now() > deadline) {
          throw fault(status::remote_error, "connect: the peer keeps a channel that has failed");
        }
        co_await ctx_->sleep(std::chrono::milliseconds(10));
      }
    } catch (const std::exception& failure) {
      for (const pending_connect& each : waiting_[target.process_id()]) each.sender->fail(failure);
      waiting_.erase(target.process_id());
    }
  }

  ur::task<ur::channel> dial(handle target) {
    std::optional<ur::error> first_failure;
    const std::vector<std::string> ways = target.ways_from(local_addresses());
    for (const std::string& way : ways) {
      ur::result<ur::channel> reached = co_await ur::attempt(ur::connect(*ctx_, way, options_));
      if (reached || status_of(reached.error()) == status::invalid_usage) {
        co_return std::move(reached).value();
      }
      if (!first_failure) first_failure = reached.error();
    }
    throw fault(status::remote_error, first_failure->what());
  }

  ur::task<> exchange_hellos(ur::channel channel, std::optional<std::uint64_t> expected) {
    const hello_message ours{wire_version, process_id_};
    co_await channel.send_value(ours);
    const hello_message theirs =
        co_await ur::with_timeout(channel.recv_value<hello_message>(), setup_timeout);
    if (theirs.version != wire_version ||
        theirs.process_id != expected.value_or(theirs.process_id)) {
      throw fault(status::remote_error,
                  "connect: " + channel.peer_id() + " is not the process that made the handle");
    }
    const bool kept = co_await choose_channel(channel, theirs.process_id);
    if (kept) {
      tasks_->spawn(serve(theirs.process_id, std::move(channel)));
    } else {
      static_cast<void>(co_await ur::attempt(channel.close()));
    }
  }

  /// Whether `channel` is the one that stays. Two processes usually dial each other at once, and
  /// the one with the lower id keeps the first channel that it gets. A process that dials itself
  /// keeps both.
  ur::task<bool> choose_channel(ur::channel& channel, std::uint64_t other) {
    if (other == process_id_) co_return true;
    if (other < process_id_) {
      const int keep = co_await ur::with_timeout(channel.recv_value<int>(), setup_timeout);
      co_return keep != 0;
    }
    const bool first = !peers_.contains(other) && chosen_.insert(other).second;
    const ur::result<> told = co_await ur::attempt(channel.send_value(int{first}));
    if (!first) co_return false;
    chosen_.erase(other);
    told.value();
    co_return true;
  }

  ur::task<> serve(std::uint64_t process_id, ur::channel channel) {
    std::string summary = "channel to " + channel.peer_id() + " over";
    for (const ur::lane_info& lane : channel.lanes()) summary += " " + lane.name;
    inform(summary);

    const auto other = std::make_shared<peer>(std::move(channel), *tasks_, *listeners_);
    peers_[process_id] = other;
    for (const pending_connect& each : waiting_[process_id]) {
      other->open(each.sender, each.listener);
    }
    waiting_.erase(process_id);
    co_await other->serve();
    std::erase_if(peers_, [&](const auto& entry) { return entry.second == other; });
  }

  ur::context* ctx_;
  ur::channel_options options_;
  std::uint64_t process_id_;
  accept_queues* listeners_;
  ur::scope* tasks_ = nullptr;
  std::map<std::uint64_t, std::shared_ptr<peer>> peers_;
  std::set<std::uint64_t> chosen_;  // Peers that are being told which channel stays.
  std::map<std::uint64_t, std::vector<pending_connect>> waiting_;
};

}  // namespace nccl
