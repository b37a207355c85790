// The connections that one channel carries, at either end.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <variant>

#include "connection.hpp"

namespace preload {

class session;

/// What the sessions of a process share.
struct network {
  ur::context& ctx;
  streams::frame_pool pool;
  ur::channel_options options;
  /// For tasks that no socket owns. It is joined when the process exits.
  ur::scope* tasks = nullptr;
  std::set<session*> sessions{};
};

/// A channel to the listener on one port. The end that made the channel opens the connections.
class session {
 public:
  /// The payload of an `open` frame.
  struct addresses {
    endpoint caller;
    endpoint listener;
  };

  /// At the listening end: offers a new connection, and says whether it was taken.
  using accept_function = std::function<bool(const std::shared_ptr<connection>&)>;
  /// At the calling end: hands back a connection that this channel could not open.
  using refusal_function = std::function<void(const std::shared_ptr<connection>&)>;

  session(network& net, ur::channel peer, accept_function on_open, refusal_function on_refusal)
      : net_(&net),
        peer_(std::move(peer)),
        on_open_(std::move(on_open)),
        on_refusal_(std::move(on_refusal)) {
    net_->sessions.insert(this);
  }

  session(const session&) = delete;
  ~session() { net_->sessions.erase(this); }

  /// Runs until the channel has ended. `on_start` is called when connections can be opened.
  ur::task<> run(std::function<void()> on_start) {
    co_await ur::when_all(send_until_finished(std::move(on_start)), receive_until_ended());
  }

  bool can_open() const noexcept { return sends_ != nullptr; }

  void open(const std::shared_ptr<connection>& caller) {
    if (connections_.size() == streams::max_streams) {
      remark_once("refused a connection: a channel carries at most 4096 at once");
      return caller->end(ECONNREFUSED);
    }
    const addresses both{caller->local, caller->remote};
    frame request(net_->pool);
    request.set_head({++last_id_, header::kind::open});
    std::memcpy(request.payload().data(), &both, sizeof both);
    request.resize(sizeof(header) + sizeof both);
    attach(caller, last_id_);
    out().send(std::move(request));
  }

  /// `is_delivering` is true from now until the peer has all that has been sent.
  void deliver() {
    for (const auto& [id, each] : connections_) each->flush_all();
    watch_delivery();
  }

  bool is_delivering() const noexcept { return is_delivering_ || !can_open(); }

  /// Closes the channel once it carries no connection.
  void finish_when_idle() {
    is_wanted_ = false;
    if (connections_.empty()) finish();
  }

  /// Closes the channel once what has been sent is delivered.
  void finish() {
    if (std::exchange(sends_, nullptr) == nullptr) return;
    while (!connections_.empty()) {
      const std::shared_ptr<connection> next = connections_.begin()->second;
      if (next->is_unanswered()) {
        hand_back(next);
      } else {
        next->on_channel_end();
      }
    }
    finished_.close();
  }

 private:
  streams::outbox out() noexcept { return {peer_, *sends_, pending_}; }

  ur::task<> send_until_finished(std::function<void()> on_start) {
    auto send = [&](ur::scope& sends) -> ur::task<> {
      sends_ = &sends;
      on_start();
      const ur::result<std::optional<std::monostate>> woken = co_await ur::attempt(finished_.pop());
      finish();
      woken.value();
    };
    co_await ur::with_scope(send);
    if (has_ended_) co_return;
    // The peer has every byte. If it is stopped or cut off, it may see a reset in place of the end
    // of a stream, which is no reason to hold up an exit.
    const ur::result<> closed =
        co_await ur::attempt(ur::with_timeout(peer_.close(), std::chrono::seconds(3)));
    if (!closed) peer_.reset();
  }

  void watch_delivery() {
    has_more_to_deliver_ = true;
    if (can_open() && !std::exchange(is_delivering_, true)) sends_->spawn(await_delivery());
  }

  ur::task<> await_delivery() {
    while (std::exchange(has_more_to_deliver_, false)) {
      while (pending_.frames > 0) co_await net_->ctx.sleep(std::chrono::milliseconds(1));
      const ur::result<> flushed = co_await ur::attempt(peer_.flush());
      if (flushed || peer_.peer_has_left()) continue;
      remark("the last bytes may not have arrived: " + std::string(flushed.error().what()));
      break;
    }
    is_delivering_ = false;
  }

  ur::task<> receive_until_ended() {
    std::function<void(frame)> on_frame = [this](frame arrived) { dispatch(std::move(arrived)); };
    const ur::result<> end =
        co_await ur::attempt(streams::receive_frames(peer_, net_->pool, std::move(on_frame)));
    const bool was_finishing = !can_open();
    const bool cuts_connections = std::ranges::any_of(
        connections_, [](const auto& each) { return each.second->awaits_data(); });
    has_ended_ = true;
    finish();
    if (end.code() == ur::errc::closed || (was_finishing && end.code() == ur::errc::cancelled)) {
      co_return;
    }
    if (cuts_connections || !peer_.peer_has_left()) end.value();
  }

  void dispatch(frame arrived) {
    if (!can_open()) return;
    const header head = arrived.head();
    if (head.what == header::kind::open) return on_open(head.stream, arrived.payload());
    const auto found = connections_.find(head.stream);
    if (found == connections_.end()) return;  // It has ended here, and the far end will hear so.
    const std::shared_ptr<connection> target = found->second;
    switch (head.what) {
      case header::kind::data: return target->on_data(std::move(arrived));
      case header::kind::credit: return target->on_credit(head.value);
      case header::kind::reset: return target->on_reset(head.value);
      case header::kind::refused:
        streams::expect(target->is_unanswered(), "a late refusal");
        return hand_back(target);
      default: streams::expect(false, "a frame of an unknown kind");
    }
  }

  void on_open(std::uint64_t id, std::span<const std::byte> payload) {
    addresses both;
    streams::expect(on_open_ && !connections_.contains(id) && payload.size() >= sizeof both,
                    "a connection that it may not open");
    std::memcpy(&both, payload.data(), sizeof both);
    streams::expect(!both.caller.is_loopback() || is_local(), "a loopback address as its own");
    both.caller.scope = both.listener.scope = 0;  // They number the other machine's interfaces.
    const auto accepted =
        std::make_shared<connection>(net_->pool, AF_UNSPEC, both.listener, both.caller);
    accepted->on_credit(streams::window);
    accepted->was_reported = true;
    if (connections_.size() == streams::max_streams || !on_open_(accepted)) {
      return out().send({id, header::kind::refused});
    }
    attach(accepted, id);
    out().send({id, header::kind::credit, streams::window});
  }

  bool is_local() const {
    return std::ranges::any_of(peer_.lanes(), [](const ur::lane_info& lane) {
      return lane.kind == ur::lane_kind::shm || lane.name == "tcp:lo";
    });
  }

  void attach(const std::shared_ptr<connection>& added, std::uint64_t id) {
    connections_.emplace(id, added);
    const auto forget = [this, id] {
      connections_.erase(id);
      if (!is_wanted_) finish_when_idle();
    };
    added->attach({out(), id, [this] { watch_delivery(); }, forget});
  }

  void hand_back(const std::shared_ptr<connection>& refused) {
    refused->detach();
    on_refusal_(refused);
  }

  network* net_;
  ur::channel peer_;
  accept_function on_open_;
  refusal_function on_refusal_;
  std::map<std::uint64_t, std::shared_ptr<connection>> connections_;
  std::uint64_t last_id_ = 0;
  ur::scope* sends_ = nullptr;  // Null before the start, and once the session is finishing.
  streams::backlog pending_;
  ur::task_queue<std::monostate> finished_{1};  // It holds nothing. Closing it ends the wait.
  bool is_wanted_ = true;
  bool is_delivering_ = false;
  bool has_more_to_deliver_ = false;
  bool has_ended_ = false;
};

}  // namespace preload
