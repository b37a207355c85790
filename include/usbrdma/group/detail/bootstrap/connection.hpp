#pragma once

// A channel that carries the messages of the bootstrap.

#include <list>
#include <vector>

#include <usbrdma/channel/channel.hpp>
#include <usbrdma/core/detail/signal.hpp>
#include <usbrdma/group/detail/bootstrap/message.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A channel to a parent or a child, with a send queue so that `post` never waits.
class bootstrap_connection : immovable {
 public:
  explicit bootstrap_connection(channel link) : link_(std::move(link)) {}

  void post(std::shared_ptr<const std::string> encoded) {
    if (ending_) return;
    outbox_.push_back(std::move(encoded));
    changed_.notify_all();
  }

  /// Closes the channel once everything posted has been delivered.
  void end() noexcept {
    ending_ = true;
    changed_.notify_all();
  }

  bool ending() const noexcept { return ending_; }

  /// Sends the queued messages. It must run for as long as the connection is used.
  task<> deliver() {
    while (!ending_ || !outbox_.empty()) {
      if (outbox_.empty()) {
        co_await changed_.wait();
      } else {
        co_await link_.send(*outbox_.front());
        outbox_.pop_front();
      }
    }
    co_await link_.close();
  }

  task<bootstrap_message> next(std::size_t longest) {
    const std::size_t length = co_await link_.probe(tag{0});
    if (length > longest) throw record_reader::bad("message", "is too long");
    std::string data(length, '\0');
    co_await link_.recv(data);
    co_return bootstrap_message::decode(std::move(data));
  }

  /// The ranks whose join requests came through this connection.
  std::vector<std::uint64_t> join_ids;

 private:
  channel link_;
  std::list<std::shared_ptr<const std::string>> outbox_;
  signal changed_;
  bool ending_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
