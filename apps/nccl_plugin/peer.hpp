#pragma once

// All the connections to one other process, over one channel. It runs on the plugin's loop.
//
// Every message has a tag of its own, made of its connection, the host's tag, and its number among
// those. So a connection that nobody reads holds up no other, a cancelled message leaves a gap that
// no later one can fill, and a send goes to the oldest grouped receive that has room for the host's
// tag. Tag 0 carries the control messages that open and close connections.

#include <chrono>
#include <map>
#include <memory>
#include <string>

#include <usbrdma/channel/channel.hpp>
#include <usbrdma/core/scope.hpp>
#include <usbrdma/core/stop.hpp>
#include <usbrdma/core/when.hpp>
#include <usbrdma/io/timeout.hpp>

#include "connection.hpp"

namespace nccl {

class peer : public std::enable_shared_from_this<peer> {
 public:
  peer(ur::channel channel, ur::scope& tasks, accept_queues& listeners)
      : channel_(std::move(channel)), tasks_(&tasks), listeners_(&listeners) {}

  /// Handles the peer's control messages until the channel ends. Connections can outlive that: a
  /// receiver still gets the messages that had arrived.
  ur::task<> serve() {
    try {
      for (;;) {
        const control_message message = co_await channel_.recv_value<control_message>();
        on(message);
      }
    } catch (const std::exception& failure) {
      for (const auto& [id, sender] : senders_) {
        if (!sender->opened) sender->fail(failure);
      }
      if (status_of(failure) != status::remote_error) {
        warn(failure.what());
        channel_.reset();
      }
    }
    senders_.clear();
    receivers_.clear();
  }

  /// Asks for a connection to one of the peer's listeners.
  void open(const shared_connection& sender, std::uint64_t listener) {
    sender->via = shared_from_this();
    do {
      last_id_ = (last_id_ % max_id) + 1;
    } while (senders_.contains(last_id_));
    sender->id = last_id_;
    senders_[sender->id] = sender;
    spawn(send_control({control_message::kind::open, sender->id, listener}));
  }

  /// Any thread may call this. It runs the request until that first waits.
  void start(connection& owner, request& work) {
    tasks_->spawn(perform(owner.shared_from_this(), work));
  }

  /// A small send is done once it is copied, so this comes before the process exits. The peer
  /// timeout bounds it.
  ur::task<> flush() {
    const std::shared_ptr<peer> kept = shared_from_this();
    const ur::result<> flushed = co_await ur::attempt(channel_.flush());
    warn_unless_arrived(flushed);
  }

  /// The same for a close, which waits only briefly, and not again until the peer has answered.
  ur::task<> flush_briefly() {
    const std::shared_ptr<peer> kept = shared_from_this();
    if (is_unresponsive_) co_return;
    const ur::result<> flushed =
        co_await ur::attempt(ur::with_timeout(channel_.flush(), flush_limit));
    is_unresponsive_ = flushed.code() == ur::errc::timed_out;
    warn_unless_arrived(flushed);
  }

  /// Cancels a connection's requests, present and future, and lets the far end know.
  void abandon(const shared_connection& end) {
    if (std::exchange(end->abandoned, true)) return;
    end->stop.request_stop();
    if (end->side == connection::role::receiver && !end->peer_has_closed) {
      spawn(send_control({control_message::kind::rejected, end->id, 0}));
    }
    retire_if_idle(*end);
  }

 private:
  struct control_message {
    enum class kind : std::uint32_t {
      open,      // From a sender. The value is the listener.
      finished,  // From a sender, as its last message.
      opened,    // From a receiver.
      rejected,  // From a receiver that has closed, or in place of `opened`.
    };

    kind what;
    std::uint32_t id;
    std::uint64_t value;
  };

  static constexpr std::chrono::seconds flush_limit{10};
  static constexpr unsigned id_shift = 40;
  static constexpr std::uint32_t max_id = (1U << 24) - 1;

  /// The number wraps long after the message that last had it is done.
  static ur::tag next_tag(connection& end, std::uint16_t host_tag) {
    const std::uint32_t number = end.started[host_tag]++ & 0xff'ffff;
    return ur::tag((std::uint64_t{end.id} << id_shift) | (std::uint64_t{host_tag} << 24) | number);
  }

  static shared_connection find(const std::map<std::uint32_t, shared_connection>& ends,
                                std::uint32_t id) {
    const auto found = ends.find(id);
    return found != ends.end() ? found->second : nullptr;
  }

  void warn_unless_arrived(const ur::result<>& flushed) const {
    if (flushed || flushed.code() == ur::errc::closed || channel_.peer_has_left()) return;
    warn(
        (std::string("the last messages may not have arrived: ") + flushed.error().what()).c_str());
  }

  void on(const control_message& message) {
    switch (message.what) {
      case control_message::kind::open: return admit(message.id, message.value);
      case control_message::kind::finished: return on_finished(find(receivers_, message.id));
      case control_message::kind::rejected: return on_rejected(find(senders_, message.id));
      case control_message::kind::opened:
        if (const shared_connection sender = find(senders_, message.id)) sender->opened = true;
        return;
    }
    throw fault(status::internal_error,
                channel_.peer_id() + " sent a control message of an unknown kind");
  }

  void admit(std::uint32_t id, std::uint64_t listener) {
    const auto receiver = std::make_shared<connection>(connection::role::receiver);
    receiver->via = shared_from_this();
    receiver->id = id;
    const bool wanted = id != 0 && id <= max_id && !receivers_.contains(id) &&
                        listeners_->offer(listener, receiver);
    if (wanted) receivers_[id] = receiver;
    spawn(send_control(
        {wanted ? control_message::kind::opened : control_message::kind::rejected, id, 0}));
  }

  void on_finished(const shared_connection& receiver) {
    if (!receiver) return;
    receiver->peer_has_closed = true;
    receiver->stop.request_stop();
    retire_if_idle(*receiver);
  }

  void on_rejected(const shared_connection& sender) {
    if (!sender) return;
    sender->peer_has_closed = true;
    if (!sender->opened) {
      sender->fail(fault(status::remote_error,
                         "connect: " + channel_.peer_id() + " has closed that listener"));
    }
    abandon(sender);
  }

  ur::task<> perform(shared_connection end, request& work) {
    ++end->running;
    status outcome = status::success;
    try {
      if (work.parts.size() == 1) {
        co_await transfer(*end, work.parts[0]);
      } else {
        std::vector<ur::task<>> all;
        all.reserve(work.parts.size());
        for (part& each : work.parts) all.push_back(transfer(*end, each));
        co_await ur::when_all(std::move(all));
      }
    } catch (const std::exception& failure) {
      outcome = status_of_failure(*end, failure);
    }
    work.finish(outcome);
    --end->running;
    retire_if_idle(*end);
  }

  ur::task<> transfer(connection& end, part& message) {
    const ur::tag label = next_tag(end, message.host_tag);
    if (end.side == connection::role::receiver) {
      const std::size_t length = co_await receive(end, message.buffer, label);
      message.buffer = message.buffer.first(length);
      co_return;
    }
    co_await ur::with_stop_token(channel_.send(message.buffer, label), end.stop.get_token());
  }

  ur::task<std::size_t> receive(connection& receiver, std::span<std::byte> buffer, ur::tag label) {
    if (receiver.peer_has_closed && !receiver.abandoned)
      return ur::with_timeout(channel_.recv(buffer, label), std::chrono::seconds(0));
    return ur::with_stop_token(channel_.recv(buffer, label), receiver.stop.get_token());
  }

  status status_of_failure(connection& end, const std::exception& failure) {
    const auto* known = dynamic_cast<const ur::error*>(&failure);
    const bool cut_short = known != nullptr && (known->code() == ur::errc::cancelled ||
                                                known->code() == ur::errc::timed_out);
    if (!cut_short) return end.fail(failure);
    if (!end.peer_has_closed) return end.failure = status::invalid_usage;  // The host cancelled.
    return end.fail(fault(status::remote_error, channel_.peer_id() + " has closed the connection"));
  }

  void retire_if_idle(connection& end) {
    if (!end.abandoned || end.running > 0) return;
    if (end.side == connection::role::sender) {
      if (senders_.erase(end.id) > 0) spawn(finish(end.id));
    } else if (end.peer_has_closed && receivers_.erase(end.id) > 0) {
      spawn(drain(end.id));
    }
  }

  ur::task<> send_control(control_message message) { co_await channel_.send_value(message); }

  /// Flushes before it sends `finished`, so that no message arrives after that.
  ur::task<> finish(std::uint32_t id) {
    co_await channel_.flush();
    is_unresponsive_ = false;
    const control_message last{control_message::kind::finished, id, 0};
    co_await channel_.send_value(last);
  }

  /// Drops the messages that nobody received, since they hold credit that all connections share.
  ur::task<> drain(std::uint32_t id) {
    const ur::tag_mask labels(ur::tag(std::uint64_t{id} << id_shift),
                              ~std::uint64_t{0} << id_shift);
    for (;;) {
      const auto taken = co_await ur::attempt(
          ur::with_timeout(channel_.recv(std::span<std::byte>(), labels), std::chrono::seconds(0)));
      if (!taken && taken.code() != ur::errc::message_too_long) co_return;
    }
  }

  void spawn(ur::task<> work) { tasks_->spawn(quietly(shared_from_this(), std::move(work))); }

  /// Ignores a failure of `work`: it fails only when the channel does, which requests report.
  static ur::task<> quietly(std::shared_ptr<peer> /*kept alive*/, ur::task<> work) {
    static_cast<void>(co_await ur::attempt(std::move(work)));
  }

  ur::channel channel_;
  ur::scope* tasks_;
  accept_queues* listeners_;
  std::uint32_t last_id_ = 0;
  bool is_unresponsive_ = false;
  std::map<std::uint32_t, shared_connection> senders_;
  std::map<std::uint32_t, shared_connection> receivers_;
};

}  // namespace nccl
