// Keeps one channel to each other process, whichever side dialled it. It runs on the plugin's loop.
#pragma once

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

/// For each step of making a channel. An engine that is starting keeps its machine very busy.
inline constexpr std::chrono::seconds patience{30};

class switchboard {
 public:
  switchboard(ur::context& ctx, ur::channel_options options, std::uint64_t node, lobby& listeners)
      : ctx_(&ctx), options_(std::move(options)), node_(node), listeners_(&listeners) {}

  /// Answers other processes for ever. Nothing else may be called before this has started.
  ur::task<> run(ur::listener& door) {
    auto answer_all = [&](ur::scope& tasks) -> ur::task<> {
      tasks_ = &tasks;
      for (;;) {
        ur::channel arrival = co_await door.accept();
        tasks.spawn(answer(std::move(arrival)));
      }
    };
    co_await ur::with_scope(answer_all);
  }

  /// In the end `sender` has opened or failed.
  void connect(const shared_connection& sender, const handle& target) {
    if (const auto known = peers_.find(target.node()); known != peers_.end()) {
      return known->second->open(sender, target.listener());
    }
    std::vector<caller>& queue = waiting_[target.node()];
    queue.push_back({sender, target.listener()});
    if (queue.size() == 1) tasks_->spawn(call(target));
  }

 private:
  struct caller {
    shared_connection sender;
    std::uint64_t listener;
  };

  struct greeting {
    std::uint64_t version;
    std::uint64_t node;
  };

  ur::task<> answer(ur::channel channel) {
    try {
      co_await meet(std::move(channel), std::nullopt);
    } catch (const std::exception& failure) {
      inform(std::string("turned a caller away: ") + failure.what());
    }
  }

  ur::task<> call(handle target) {
    try {
      ur::channel channel = co_await dial(target);
      co_await meet(std::move(channel), target.node());
      // If the peer chose the channel that it dialled, word of that is on its way.
      const auto deadline = std::chrono::steady_clock::now() + patience;
      while (waiting_.contains(target.node())) {
        if (std::chrono::steady_clock::now() > deadline) {
          throw fault(status::remote_error, "connect: the peer keeps a channel that has failed");
        }
        co_await ctx_->sleep(std::chrono::milliseconds(10));
      }
    } catch (const std::exception& failure) {
      for (const caller& each : waiting_[target.node()]) each.sender->fail(failure);
      waiting_.erase(target.node());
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

  ur::task<> meet(ur::channel channel, std::optional<std::uint64_t> expected) {
    const greeting ours{wire_version, node_};
    co_await channel.send_value(ours);
    const greeting theirs = co_await ur::with_timeout(channel.recv_value<greeting>(), patience);
    if (theirs.version != wire_version || theirs.node != expected.value_or(theirs.node)) {
      throw fault(status::remote_error,
                  "connect: " + channel.peer_id() + " is not the process that made the handle");
    }
    const bool kept = co_await agree(channel, theirs.node);
    if (kept) {
      tasks_->spawn(serve(theirs.node, std::move(channel)));
    } else {
      static_cast<void>(co_await ur::attempt(channel.close()));
    }
  }

  /// Whether `channel` is the one that stays. Two processes usually dial each other at once, and
  /// the one with the lower number keeps the first that it gets. One that dials itself keeps both.
  ur::task<bool> agree(ur::channel& channel, std::uint64_t other) {
    if (other == node_) co_return true;
    if (other < node_) {
      const int verdict = co_await ur::with_timeout(channel.recv_value<int>(), patience);
      co_return verdict != 0;
    }
    const bool first = !peers_.contains(other) && chosen_.insert(other).second;
    const ur::result<> told = co_await ur::attempt(channel.send_value(int{first}));
    if (!first) co_return false;
    chosen_.erase(other);
    told.value();
    co_return true;
  }

  ur::task<> serve(std::uint64_t node, ur::channel channel) {
    std::string summary = "channel to " + channel.peer_id() + " over";
    for (const ur::lane_info& lane : channel.lanes()) summary += " " + lane.name;
    inform(summary);

    const auto other = std::make_shared<peer>(std::move(channel), *tasks_, *listeners_);
    peers_[node] = other;
    for (const caller& each : waiting_[node]) other->open(each.sender, each.listener);
    waiting_.erase(node);
    co_await other->serve();
    std::erase_if(peers_, [&](const auto& entry) { return entry.second == other; });
  }

  ur::context* ctx_;
  ur::channel_options options_;
  std::uint64_t node_;
  lobby* listeners_;
  ur::scope* tasks_ = nullptr;
  std::map<std::uint64_t, std::shared_ptr<peer>> peers_;
  std::set<std::uint64_t> chosen_;  // Peers that are being told which channel stays.
  std::map<std::uint64_t, std::vector<caller>> waiting_;
};

}  // namespace nccl
