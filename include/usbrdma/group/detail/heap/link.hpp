#pragma once

// A symmetric heap's traffic with one other rank.
//
// Requests are messages with one tag, so the channel delivers each exactly once and in order,
// whatever happens to its lanes. That is all that atomics and signals need. Replies have a tag and
// a reader of their own, which never sends: two ranks that flood each other cannot deadlock.

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/channel/channel.hpp>
#include <usbrdma/core/detail/list.hpp>
#include <usbrdma/core/detail/signal.hpp>
#include <usbrdma/core/when.hpp>
#include <usbrdma/group/detail/heap/memory.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class heap_link : immovable {
 public:
  /// `changed` is notified whenever the peer may have changed `memory`.
  heap_link(channel& peer, heap_memory& memory, signal& changed)
      : peer_(&peer), memory_(&memory), changed_(&changed) {}

  /// Serves the peer's requests until it is stopped, or the peer is lost.
  task<> serve() {
    std::vector<std::byte> message(longest_request);
    for (;;) {
      const std::size_t size = co_await peer_->recv(message, tag{request_tag});
      heap_request request;
      if (size < sizeof request) throw protocol_violation("a request is too short");
      std::memcpy(&request, message.data(), sizeof request);
      const const_bytes data = const_bytes(message).first(size).subspan(sizeof request);
      const heap_reply reply{request.reply_id, memory_->apply(request, data)};
      changed_->notify_all();
      if (reply.id != 0) co_await peer_->send_value(reply, tag{reply_tag});
    }
  }

  /// Hands replies to their callers until it is stopped, or the peer is lost.
  task<> collect_replies() {
    for (;;) {
      heap_reply reply;
      const bytes buffer = std::as_writable_bytes(std::span(&reply, 1));
      const std::size_t size = co_await peer_->recv(buffer, tag{reply_tag});
      if (size < sizeof reply || reply.id > last_id_) {
        throw protocol_violation("a reply has no request");
      }
      answer(reply);
    }
  }

  /// Stores `data` at `request.data`, and then has the peer perform the rest of `request`.
  task<> put(heap_request request, const_bytes data) {
    if (data.size() > heap_inline_limit) {
      co_await quiet();
      co_await peer_->write(data, window(request.data, data.size()));
      data = {};
    }
    borrowed_buffer message(spare_buffers_);
    const const_bytes header = std::as_bytes(std::span(&request, 1));
    message.content.assign(header.begin(), header.end());
    message.content.insert(message.content.end(), data.begin(), data.end());
    ++posted_;
    co_await peer_->send(message.content, tag{request_tag});
  }

  task<> get(bytes data, heap_place from) {
    co_await quiet();
    co_await peer_->read(data, window(from, data.size()));
  }

  /// Has the peer perform `request`, and yields its reply.
  task<std::uint64_t> call(heap_request request) {
    request.reply_id = ++last_id_;
    pending_call pending(calls_, request.reply_id);
    const std::uint64_t earlier = posted_++;
    co_await peer_->send(std::as_bytes(std::span(&request, 1)), tag{request_tag});
    while (!pending.value) co_await pending.answered.wait(step_.c_str());
    applied_ = std::max(applied_, earlier + 1);
    co_return *pending.value;
  }

  bool is_quiet() const noexcept { return applied_ == posted_; }

  /// Waits until the peer has performed every request so far. One-sided operations bypass the
  /// requests, so they start with this.
  task<> quiet() {
    if (is_quiet()) co_return;
    const heap_request nothing;
    co_await call(nothing);
  }

  /// Grants the peer access to a new array. Once all ranks have the array, `exchange_remotes` must
  /// follow.
  void expose(std::uint64_t array, bytes memory) {
    arrays_.emplace(array, shared_array{peer_->expose(memory, access::read_write), {}});
  }

  task<> exchange_remotes(std::uint64_t array) {
    const tag private_tag{reply_tag + array};
    // Even a small send waits for its receive when the channel is short of credit.
    const auto both =
        co_await when_all(peer_->recv_value<remote<std::byte>>(private_tag),
                          peer_->send_value(arrays_.at(array).ours.remote(), private_tag));
    arrays_.at(array).theirs = std::get<0>(both);
  }

  task<> revoke(std::uint64_t array) {
    auto entry = arrays_.extract(array);
    if (entry) co_await entry.mapped().ours.revoke();
  }

  task<> revoke_all() {
    while (!arrays_.empty()) co_await revoke(arrays_.begin()->first);
  }

 private:
  // Each array has a tag of its own, above these two.
  static constexpr std::uint64_t request_tag = 0;
  static constexpr std::uint64_t reply_tag = 1;
  static constexpr std::size_t longest_request = sizeof(heap_request) + heap_inline_limit;

  struct shared_array {
    grant<std::byte> ours;
    remote<std::byte> theirs;
  };

  struct pending_call : list_node<heap_link> {
    pending_call(list<pending_call, heap_link>& all, std::uint64_t number) : all(&all), id(number) {
      all.push_back(*this);
    }

    ~pending_call() {
      if (linked()) all->erase(*this);
    }

    list<pending_call, heap_link>* all;
    std::uint64_t id;
    std::optional<std::uint64_t> value;
    signal answered;
  };

  /// A buffer that returns to its pool, so that a put allocates nothing after warm-up.
  struct borrowed_buffer : immovable {
    explicit borrowed_buffer(std::vector<std::vector<std::byte>>& from) : pool(&from) {
      if (from.empty()) from.reserve(from.capacity() + 1);  // The destructor cannot make room.
      if (from.empty()) return;
      content = std::move(from.back());
      from.pop_back();
    }

    ~borrowed_buffer() { pool->push_back(std::move(content)); }

    std::vector<std::vector<std::byte>>* pool;
    std::vector<std::byte> content;
  };

  // Replies come in the order of the calls, so the loop skips only calls that are being cancelled.
  void answer(const heap_reply& reply) {
    for (pending_call& caller : calls_) {
      if (caller.id > reply.id) return;
      if (caller.id < reply.id) continue;
      calls_.erase(caller);
      caller.value = reply.value;
      return caller.answered.notify_all();
    }
  }

  remote<std::byte> window(heap_place place, std::size_t size) const {
    const auto found = arrays_.find(place.array);
    if (found == arrays_.end()) {
      throw error(errc::invalid_argument, "the symmetric array was freed");
    }
    return found->second.theirs.slice(place.offset, size);
  }

  error protocol_violation(std::string_view why) const {
    return {errc::protocol_error, concat(step_, ": ", why)};
  }

  channel* peer_;
  heap_memory* memory_;
  signal* changed_;
  std::string step_ = concat("symmetric heap of ", printable(peer_->peer_id()));
  std::map<std::uint64_t, shared_array> arrays_;
  std::vector<std::vector<std::byte>> spare_buffers_;
  list<pending_call, heap_link> calls_;
  std::uint64_t last_id_ = 0;
  std::uint64_t posted_ = 0;
  std::uint64_t applied_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
