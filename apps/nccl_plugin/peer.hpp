#pragma once

// All the connections to one other process, over one channel. It runs on the plugin's loop.
//
// Every message has a tag of its own, made of its connection and its number. So a connection that
// nobody reads holds up no other, and a cancelled message leaves a gap that no later one can fill.
// Tag 0 carries the control messages that open and close connections.

#include <chrono>
#include <map>
#include <memory>
#include <string>

#include <usbrdma/channel/channel.hpp>
#include <usbrdma/core/scope.hpp>
#include <usbrdma/core/stop.hpp>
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
      if (status_of(failure) != status::remote_error) channel_.reset();
    }
    senders_.clear();
    receivers_.clear();
  }

  /// Asks for a connection to one of the peer's listeners.
  void open(const shared_connection& sender, std::uint64_t listener) {
    sender->via = shared_from_this();
    sender->id = ++last_id_;
    senders_[sender->id] = sender;
    spawn(send_control({control_message::kind::open, sender->id, listener}));
  }

  void start(connection& owner, request& work) {
    tasks_->spawn(perform(owner.shared_from_this(), work));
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
      finished,  // From a sender, as its last message. The value is how many messages it started.
      opened,    // From a receiver.
      rejected,  // From a receiver that has closed, or in place of `opened`.
    };

    kind what;
    std::uint32_t id;
    std::uint64_t value;
  };

  /// The send of a larger message completes only once the peer has it.
  static constexpr std::size_t eager_limit = 65 << 10;
  /// More messages than a channel holds for receives that are not posted.
  static constexpr std::uint64_t most_unread = 1 << 16;

  static ur::tag tag_of(std::uint32_t id, std::uint64_t number) noexcept {
    return ur::tag((std::uint64_t{id} << 32) | static_cast<std::uint32_t>(number));
  }

  static shared_connection find(const std::map<std::uint32_t, shared_connection>& ends,
                                std::uint32_t id) {
    const auto found = ends.find(id);
    return found != ends.end() ? found->second : nullptr;
  }

  void on(const control_message& message) {
    switch (message.what) {
      case control_message::kind::open: return admit(message.id, message.value);
      case control_message::kind::finished:
        return on_finished(find(receivers_, message.id), message.value);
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
    const bool wanted =
        id != 0 && !receivers_.contains(id) && listeners_->offer(listener, receiver);
    if (wanted) receivers_[id] = receiver;
    spawn(send_control(
        {wanted ? control_message::kind::opened : control_message::kind::rejected, id, 0}));
  }

  void on_finished(const shared_connection& receiver, std::uint64_t count) {
    if (!receiver) return;
    receiver->peer_has_closed = true;
    receiver->sent_in_all = count;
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
    const std::uint64_t number = end->started++;
    ++end->running;
    status outcome = status::success;
    try {
      if (end->side == connection::role::sender) {
        co_await send(*end, work.buffer, tag_of(end->id, number));
      } else {
        const std::size_t length = co_await receive(*end, work.buffer, tag_of(end->id, number));
        work.buffer = work.buffer.first(length);
      }
    } catch (const std::exception& failure) {
      end->first_missed = std::min(end->first_missed, number);
      outcome = status_of_failure(*end, failure);
    }
    work.finish(outcome);
    --end->running;
    retire_if_idle(*end);
  }

  ur::task<> send(connection& sender, std::span<std::byte> data, ur::tag label) {
    co_await ur::with_stop_token(channel_.send(data, label), sender.stop.get_token());
    if (data.size() > eager_limit) co_return;
    // The host may exit as soon as a send is done, so by then the peer must have it. A peer that
    // received it and exited at once fails the flush, but the send has succeeded.
    const ur::result<> flushed =
        co_await ur::attempt(ur::with_stop_token(channel_.flush(), sender.stop.get_token()));
    if (flushed.code() == ur::errc::peer_lost && !channel_.peer_has_left()) flushed.value();
  }

  ur::task<std::size_t> receive(connection& receiver, std::span<std::byte> buffer, ur::tag label) {
    if (receiver.peer_has_closed && !receiver.abandoned) return take_if_there(buffer, label);
    return ur::with_stop_token(channel_.recv(buffer, label), receiver.stop.get_token());
  }

  ur::task<std::size_t> take_if_there(std::span<std::byte> buffer, ur::tag label) {
    return ur::with_timeout(channel_.recv(buffer, label), std::chrono::seconds(0));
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
      if (senders_.erase(end.id) > 0) spawn(finish(end.id, end.started));
    } else if (end.peer_has_closed && receivers_.erase(end.id) > 0) {
      spawn(drain(end.id, std::min(end.first_missed, end.started), end.sent_in_all));
    }
  }

  ur::task<> send_control(control_message message) { co_await channel_.send_value(message); }

  /// Flushes before it sends `finished`, so that no message arrives after that.
  ur::task<> finish(std::uint32_t id, std::uint64_t count) {
    co_await channel_.flush();
    const control_message last{control_message::kind::finished, id, count};
    co_await channel_.send_value(last);
  }

  /// Drops the messages that nobody received, since they hold credit that all connections share.
  ur::task<> drain(std::uint32_t id, std::uint64_t first, std::uint64_t end) {
    for (std::uint64_t number = first; number < std::min(end, first + most_unread); ++number) {
      static_cast<void>(co_await ur::attempt(take_if_there({}, tag_of(id, number))));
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
  std::map<std::uint32_t, shared_connection> senders_;
  std::map<std::uint32_t, shared_connection> receivers_;
};

}  // namespace nccl
