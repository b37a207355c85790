#pragma once

// Sends and receives cells, as messages on the channels to a rank's neighbours.

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include <usbrdma/lanes/relay/wire.hpp>
#include <usbrdma/protocol/engine.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::relay {

/// Implemented by whatever drives a `router`. No call may call back into the router.
class router_host {
 public:
  /// The engine of the channel to `rank`, or null if that has been destroyed.
  virtual engine* channel_to(rank_id rank) noexcept = 0;
  /// Asks for `router::pump` to be called before user code runs again.
  virtual void wake() noexcept = 0;

 protected:
  ~router_host() = default;
};

class hop_set;

/// The memory of one cell, and the request that sends or receives it.
class cell final : public list_node<cell> {
 public:
  cell() : memory_(std::make_unique_for_overwrite<std::byte[]>(cell_size)) {}

  const_bytes content() const noexcept { return {memory_.get(), size_}; }

  void begin(const cell_header& header) noexcept {
    size_ = 0;
    has_data_ = header.kind == cell_kind::data;
    append(bytes_of(header));
  }

  /// Returns how much of `data` has fitted.
  std::size_t append(const_bytes data) noexcept {
    const std::size_t count = std::min(data.size(), cell_size - size_);
    copy_bytes(data.first(count), memory_.get() + size_);
    size_ += count;
    return count;
  }

 private:
  friend hop_set;

  struct message final : request {
    message(const request_params& params, hop_set& hops, cell& owner)
        : request(params), hops(&hops), owner(&owner) {}

    void on_complete() noexcept override;

    hop_set* hops;
    cell* owner;
  };

  std::unique_ptr<std::byte[]> memory_;
  std::size_t size_ = 0;
  rank_id neighbour_ = 0;
  bool has_data_ = false;
  bool has_arrived_ = false;
  std::optional<message> message_;
};

/// It calls engines only in `listen`, `receive` and `transmit`, so the rest is safe inside an
/// engine's own calls. The channels must have ended before it is destroyed.
class hop_set : immovable {
 public:
  hop_set(router_host& host, std::size_t ranks) : host_(&host), hops_(ranks) {}

  /// How many cells it has ever needed at once.
  std::size_t cell_count() const noexcept { return cells_.size(); }

  /// Whether so many cells without data wait for `neighbour` that no new work should be added.
  bool is_congested(rank_id neighbour) const noexcept {
    return hops_[neighbour].control_cells >= most_control_cells;
  }

  void listen(rank_id neighbour) {
    for (std::size_t count = 0; count < posted_receives; ++count) post_receive(neighbour);
  }

  /// The caller fills it, and passes it to `send`.
  cell& begin(const cell_header& header) {
    cell& fresh = take_cell();
    fresh.begin(header);
    return fresh;
  }

  void send(rank_id neighbour, cell& full) noexcept {
    full.neighbour_ = neighbour;
    if (!full.has_data_) ++hops_[neighbour].control_cells;
    outbox_.push_back(full);
    host_->wake();
  }

  void send(rank_id neighbour, const cell_header& header, const_bytes payload = {}) {
    cell& fresh = begin(header);
    ensure(fresh.append(payload) == payload.size(), "a payload fits its cell");
    send(neighbour, fresh);
  }

  /// Sends on the cell that `receive` is handling, without a copy.
  void forward(rank_id neighbour, const cell_header& header) noexcept {
    current_->has_data_ = header.kind == cell_kind::data;
    send(neighbour, *std::exchange(current_, nullptr));
  }

  /// Calls `handle(neighbour, content)` for the cells that have arrived, each neighbour's in order.
  /// If that throws a `violation`, the neighbour's channel is ended.
  template <class Handle>
  void receive(Handle handle) {
    while (std::exchange(any_arrived_, false)) {
      for (std::size_t rank = 0; rank < hops_.size(); ++rank) {
        const list<cell, cell>& posted = hops_[rank].posted;
        while (!posted.empty() && posted.front()->has_arrived_)
          receive_one(static_cast<rank_id>(rank), handle);
      }
    }
  }

  void transmit() {
    while (cell* next = outbox_.pop_front()) submit(*next, request_params::kind::send, next->size_);
  }

 private:
  friend cell;

  /// Several, so that a cell seldom has to wait a round trip for its receive.
  static constexpr std::size_t posted_receives = 8;
  static constexpr std::size_t most_control_cells = 64;

  struct hop {
    list<cell, cell> posted;
    std::size_t control_cells = 0;
  };

  cell& take_cell() { return free_.empty() ? cells_.emplace_back() : *free_.pop_front(); }

  void submit(cell& which, request_params::kind what, std::size_t size) {
    request_params params;
    params.what = what;
    params.type = code_of<std::byte>;
    params.buffer = {which.memory_.get(), size};
    params.key.space = cell_space;
    cell::message& message = which.message_.emplace(params, *this, which);
    message.holds_up_flush = false;
    if (engine* channel = host_->channel_to(which.neighbour_)) return channel->submit(message);
    message.outcome = errc::closed;
    on_complete(which, message);
  }

  void post_receive(rank_id neighbour) {
    cell& fresh = take_cell();
    fresh.neighbour_ = neighbour;
    fresh.has_arrived_ = false;
    hops_[neighbour].posted.push_back(fresh);
    submit(fresh, request_params::kind::recv, cell_size);
  }

  template <class Handle>
  void receive_one(rank_id neighbour, Handle& handle) {
    current_ = hops_[neighbour].posted.pop_front();
    const errc outcome = current_->message_->outcome;
    try {
      expect(outcome != errc::message_too_long, "size of a cell");
      // Any other failure is the end of the channel, of which the router hears from its host.
      if (outcome == success) {
        handle(neighbour, current_->content());
        post_receive(neighbour);
      }
    } catch (const violation& broken) {
      if (engine* channel = host_->channel_to(neighbour))
        channel->reject(concat("the peer broke the protocol: bad ", broken.field));
    }
    if (current_ != nullptr) free_.push_front(*std::exchange(current_, nullptr));
  }

  // A send fails only with its channel, and the circuits over that are then closed.
  void on_complete(cell& done, const request& message) noexcept {
    if (message.is_receive()) {
      done.size_ = message.outcome == success ? message.found_size : 0;
      done.has_arrived_ = any_arrived_ = true;
      return host_->wake();
    }
    if (is_congested(done.neighbour_)) host_->wake();
    if (!done.has_data_) --hops_[done.neighbour_].control_cells;
    free_.push_front(done);
  }

  router_host* host_;
  std::deque<cell> cells_;
  list<cell, cell> free_;
  list<cell, cell> outbox_;
  std::vector<hop> hops_;
  cell* current_ = nullptr;
  bool any_arrived_ = false;
};

inline void cell::message::on_complete() noexcept { hops->on_complete(*owner, *this); }

}  // namespace usbrdma::inline USBRDMA_ABI::detail::relay
