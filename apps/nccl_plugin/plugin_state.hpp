#pragma once

// The plugin as the host's threads see it. They run the loop themselves, in `isend`, `irecv` and
// `test`. While they are busy elsewhere, the context's standby thread keeps transfers going.

#include <unistd.h>

#include <map>
#include <mutex>
#include <optional>
#include <random>

#include "../common/engine_options.hpp"
#include "connection_manager.hpp"

namespace nccl {

struct listener {
  std::uint64_t id;
};

/// Memory that RDMA lanes use in place. Only the loop makes and destroys the region.
using registration = std::shared_ptr<ur::region<std::byte>>;

/// The only instance lasts as long as the process: version 8 has no call to end it.
class plugin_state {
 public:
  plugin_state()
      : options_(channel_options()),
        ctx_(loop_options()),
        listening_(listen_everywhere(ctx_, options_)),
        port_(port_of(listening_.addresses().at(0))),
        manager_(ctx_, options_, id_, listeners_),
        running_(ctx_.start(manager_.run(listening_))) {
    running_.on_done([this] { running_.get(); });  // It ends only by failing, which this logs.
    inform("listening on port " + std::to_string(port_));
  }

  plugin_state(const plugin_state&) = delete;
  plugin_state& operator=(const plugin_state&) = delete;

  const network& links() const noexcept { return network_; }

  /// One pass of the loop, which does not block.
  void make_progress() { ctx_.poll(); }

  /// False in a forked child, which needs a state of its own.
  bool is_usable() const noexcept { return ::getpid() == process_; }

  void flush_at_exit() {
    if (is_usable()) ctx_.run(manager_.flush_all());
  }

  listener* listen(void* handle_bytes) {
    auto made = std::make_unique<listener>(listener{random_number()});
    handle(id_, made->id, port_, network_.addresses()).write(handle_bytes);
    listeners_.open(made->id);
    return made.release();
  }

  /// Null until a sender has connected.
  connection* accept(const listener& listening) { return hand_over(listeners_.take(listening.id)); }

  void close(std::unique_ptr<listener> listening) {
    for (shared_connection& left : listeners_.close(listening->id)) release(std::move(left));
  }

  /// Leaves `made` null until the listener has answered. The handle identifies the attempt.
  status connect(const handle& target, void*& made) {
    const std::lock_guard lock(mutex_);
    const std::pair key(target.process_id(), target.listener());
    shared_connection& attempt = attempts_[key];
    if (!attempt) {
      attempt = std::make_shared<connection>(connection::role::sender);
      ctx_.post([this, target, sender = attempt] { manager_.connect(sender, target); });
    }
    if (!attempt->opened && attempt->failure == status::success) return status::success;
    shared_connection settled = std::move(attempt);
    attempts_.erase(key);
    const status outcome = settled->failure;
    if (outcome == status::success) {
      made = hand_over(std::move(settled));
    } else {
      release(std::move(settled));
    }
    return outcome;
  }

  /// Null if the connection has all the requests that it can hold. Hosts expect to learn of a
  /// failure from `test`, so a connection that has failed still takes requests.
  static request* start(connection& end, std::span<const part> parts) {
    request* work = end.claim(parts);
    if (work == nullptr) return nullptr;
    if (const status failure = end.failure; failure != status::success) {
      work->finish(failure);
      return work;
    }
    try {
      end.via->start(end, *work);
    } catch (...) {
      work->now = request::stage::free;
      throw;
    }
    return work;
  }

  void close(connection& end) {
    cancel_requests(end);
    if (end.side == connection::role::sender) ctx_.run(end.via->flush_briefly());
    release(std::move(end.hosts_reference));
  }

  registration* register_memory(std::span<std::byte> memory) {
    auto made = std::make_unique<registration>();
    ctx_.run(replace(*made, memory));
    return made.release();
  }

  /// The host frees a buffer straight after this, and only then closes the connection.
  void deregister_memory(connection& end, std::unique_ptr<registration> memory) {
    if (end.is_using(memory.get())) cancel_requests(end);
    ctx_.run(replace(*memory, std::nullopt));
  }

 private:
  static std::uint64_t random_number() {
    std::random_device source;
    return std::uniform_int_distribution<std::uint64_t>()(source);
  }

  static connection* hand_over(shared_connection end) noexcept {
    connection* pointer = end.get();
    if (pointer != nullptr) pointer->hosts_reference = std::move(end);
    return pointer;
  }

  ur::channel_options channel_options() const {
    ur::channel_options options = engine_options();
    options.lanes = network_.lanes();
    options.connect_timeout = setup_timeout;
    return options;
  }

  static ur::context_options loop_options() {
    ur::context_options options;
    options.shared = true;
    return options;
  }

  static std::uint16_t port_of(const std::string& address) {
    return static_cast<std::uint16_t>(std::stoi(address.substr(address.rfind(':') + 1)));
  }

  static ur::listener listen_everywhere(ur::context& ctx, const ur::channel_options& options) {
    try {
      return ur::listen(ctx, "[::]:0", options);
    } catch (const ur::error&) {
      return ur::listen(ctx, "0.0.0.0:0", options);  // The machine has no IPv6.
    }
  }

  /// The host registers one buffer with many connections. With a region each, a transfer could
  /// depend on the region of a connection that closes.
  registration region_over(std::span<std::byte> memory) {
    std::erase_if(regions_, [](const auto& entry) { return entry.second.expired(); });
    registration::weak_type& known = regions_[{memory.data(), memory.size()}];
    registration shared = known.lock();
    if (!shared) known = shared = std::make_shared<ur::region<std::byte>>(ctx_.adopt(memory));
    return shared;
  }

  /// It is done before the host's call returns: the host may map other pages at the same address,
  /// and a transfer must not find the old region.
  ur::task<> replace(registration& entry, std::optional<std::span<std::byte>> memory) {
    entry = memory ? region_over(*memory) : nullptr;
    co_return;
  }

  /// The loop ends the wait without needing the peer.
  void cancel_requests(connection& end) {
    ctx_.post([&end] { end.via->abandon(end.shared_from_this()); });
    make_progress();
    end.wait_until_idle();
  }

  /// A connection may be the last owner of a channel, so it ends inside the loop.
  void release(shared_connection end) {
    ctx_.post([end = std::move(end)] {
      if (end->via) end->via->abandon(end);
    });
  }

  const std::uint64_t id_ = random_number();
  const network network_;
  accept_queues listeners_;
  const pid_t process_ = ::getpid();
  const ur::channel_options options_;
  ur::context ctx_;
  ur::listener listening_;
  std::uint16_t port_;
  connection_manager manager_;
  std::map<std::pair<std::byte*, std::size_t>, registration::weak_type> regions_;  // Loop only.

  std::mutex mutex_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, shared_connection> attempts_;
  ur::task_handle<> running_;
};

}  // namespace nccl
