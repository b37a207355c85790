#pragma once

// The state behind `verbs::queue_pair`: it posts operations in order, and matches their
// completions.

#include <memory>
#include <optional>
#include <vector>

#include <usbrdma/io/detail/loop/sleep.hpp>
#include <usbrdma/verbs/detail/driver.hpp>
#include <usbrdma/verbs/detail/work_rules.hpp>
#include <usbrdma/verbs/detail/work_slots.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class work_queues final : public verbs_driver {
 public:
  work_queues(event_loop& loop, shared_connection made) : verbs_driver(loop, std::move(made)) {}

  ~work_queues() { finish_fence(); }

  using verbs_driver::loop;

  const verbs::queue_pair_options& options() const noexcept { return connection().options(); }
  verbs::endpoint local() const noexcept { return connection().local(source_gid()); }
  ibv_qp* native_pair() const noexcept { return live() ? connection().native_pair() : nullptr; }

  static task<> connect(std::shared_ptr<work_queues> self, verbs::endpoint peer) {
    if (const char* field = malformed_field(peer)) {
      throw error(errc::invalid_argument, concat("connect: the peer's ", field, " is not valid"));
    }
    if (self->failure_) throw error(*self->failure_);
    if (self->state_ != state::fresh) {
      throw error(errc::invalid_argument, "connect: a queue pair connects only once");
    }
    self->state_ = state::connecting;
    try {
      co_await connect_off_loop(self->share_connection(), peer, self->source_gid());
      // The peer may send as soon as this returns, so the earlier receives must be posted.
      while (self->receives_.stalled && self->live()) co_await sleep(retry_period);
    } catch (const error& failure) {
      self->fail(self->failure(errc::device_error, failure.what()));
      throw;
    }
    if (self->failure_) throw error(*self->failure_);
    self->state_ = state::connected;
    self->post_waiting();
  }

  /// Throws for a mistake in the call, which leaves the queue pair as it was.
  void submit(pending_work& work) {
    if (failure_) throw error(*failure_);
    if (work.size() == 0) return work.finish();
    work_queue& queue = queue_of(work);
    // A receive can complete before `connect` has returned, so an answer to it waits for that.
    if (&queue == &sends_ && state_ == state::fresh) {
      throw failure(errc::invalid_argument,
                    concat(work.name(), ": the queue pair is not connected"));
    }
    for (std::size_t index = 0; index < work.size(); ++index) {
      try {
        rules_.check(work.at(index));
      } catch (const error& mistake) {
        throw failure(work, index, mistake.code(), mistake.what());
      }
    }
    if (work.is_batch()) work.params_.batch->begin_use();
    queue.waiting.push_back(work);
    post_waiting(queue);
  }

  /// Cancels `work` by failing the queue pair, since a device cannot cancel a single request.
  void cancel(pending_work& work) noexcept {
    poll();  // A request that has already completed is not cancelled.
    if (!work.unfinished()) return;
    if (!work.failure_) work.failure_ = cancellation(work.name());
    fail(failure(errc::device_error,
                 concat("the queue pair failed when a ", work.name(), " was stopped")));
  }

  void close() noexcept {
    if (!failure_) failure_ = cancellation(concat(connection().name(), ": queue pair"));
    loop().timers().clear(retry_);
    finish_fence();
    on_fenced();
  }

 private:
  enum class state : std::uint8_t { fresh, connecting, connected };

  struct work_queue {
    work_slots slots;
    /// The operations that have requests yet to post, and those that have none.
    list<pending_work, pending_work> waiting{};
    list<pending_work, pending_work> posted{};
    /// Whether the first that waits does so for a region to be registered.
    bool stalled = false;
  };

  /// Retries a request that waits for its region to be registered.
  struct retry_timer final : detail::timer {
    explicit retry_timer(work_queues& queues) : owner(&queues) {}

    void on_expiry() noexcept override {
      owner->receives_.stalled = owner->sends_.stalled = false;
      owner->post_waiting();
    }

    work_queues* owner;
  };

  static constexpr duration retry_period = std::chrono::microseconds(200);

  const gid_entry& source_gid() const noexcept {
    return *std::ranges::find(connection().facts().gids, *options().gid_index, &gid_entry::index);
  }

  work_queue& queue_of(const pending_work& work) noexcept {
    return work.at(0).is_receive() ? receives_ : sends_;
  }

  error failure(errc code, std::string_view what) const {
    return {code, concat(connection().name(), ": ", what)};
  }

  error failure(const pending_work& work, std::size_t index, std::error_code code,
                std::string_view what) const {
    const std::string place = work.is_batch() ? concat("request ", index, " of the batch: ") : "";
    return {code,
            concat(connection().name(), ": ", place, name_of(work.at(index).what), ": ", what)};
  }

  void post_waiting() noexcept {
    post_waiting(receives_);
    post_waiting(sends_);
  }

  /// No send may pass a receive that waits for a registration: the answer would find no receive.
  bool may_post(const work_queue& queue) const noexcept {
    if (!live() || receives_.stalled || queue.waiting.empty()) return false;
    return &queue == &receives_ || (state_ == state::connected && !sends_.stalled);
  }

  void post_waiting(work_queue& queue) noexcept {
    while (may_post(queue)) {
      pending_work& work = *queue.waiting.front();
      // A long batch goes half a queue at a time, so that the device always has the other half.
      const std::size_t depth = queue.slots.depth();
      const std::size_t part = work.size() <= depth ? depth : (depth + 1) / 2;
      // Receives take any slot that is free, or a peer's burst could find none.
      const std::size_t most = &queue == &receives_ ? queue.slots.room() : part;
      const std::size_t count = std::min(work.size() - work.next_, most);
      if (most == 0 || count > queue.slots.room()) break;
      try {
        queue.stalled = !post(queue, work, count);
      } catch (const error& refusal) {
        if (!work.failure_) work.failure_ = refusal;
        work.next_ = work.size();
      }
      if (!live()) return;
      if (queue.stalled) loop().timers().set(retry_, clock::now() + retry_period);
      if (work.next_ < work.size()) continue;
      queue.posted.push_back(*queue.waiting.pop_front());
      finish_if_done(queue, work);
    }
    expect_work();
  }

  /// Posts the next `count` requests of `work` in one call. It posts none if it throws, or if it
  /// returns false because a region is still being registered.
  bool post(work_queue& queue, pending_work& work, std::size_t count) {
    try {
      if (!make_chain(queue, work, count)) {
        discard_chain(queue);
        return false;
      }
      post_chain(queue, work);
    } catch (const error&) {
      discard_chain(queue);
      throw;
    }
    work.next_ += count;
    return true;
  }

  bool make_chain(work_queue& queue, pending_work& work, std::size_t count) {
    chain_.clear();
    send_chain_.clear();
    receive_chain_.clear();
    sges_.clear();
    // The requests point into it, so it must not grow later.
    sges_.reserve(count * std::max(*options().send_sges, *options().receive_sges));
    for (std::size_t index = work.next_; index < work.next_ + count; ++index) {
      const work_request request = work.at(index);
      // An empty WRITE or READ has no effect, and USB4 fails the queue pair for the first.
      if (request.is_one_sided() && !request.immediate && request.far.elements == 0) continue;
      work_slot& slot = *chain_.emplace_back(&queue.slots.take(work, index));
      const std::size_t first = sges_.size();
      if (!memory_.locate(request, slot.memory, sges_)) return false;
      const auto sge_count = static_cast<int>(sges_.size() - first);
      if (request.is_receive()) {
        receive_chain_.push_back({slot.id, nullptr, sges_.data() + first, sge_count});
        continue;
      }
      ibv_send_wr& made = send_chain_.emplace_back(to_verbs(request));
      made.wr_id = slot.id;
      made.sg_list = sges_.data() + first;
      made.num_sge = sge_count;
      made.send_flags = IBV_SEND_SIGNALED | (slot.memory.is_inline ? IBV_SEND_INLINE : 0);
    }
    // The USB4 driver reports nothing for an unsignalled request, not even its failure.
    if (!connection().facts().info.usb4) signal_only_last();
    return true;
  }

  void signal_only_last() noexcept {
    for (std::size_t i = 1; i < send_chain_.size(); ++i) {
      send_chain_[i - 1].send_flags &= ~unsigned{IBV_SEND_SIGNALED};
      send_chain_[i - 1].wr_id |= verbs_connection::unsignalled;
      chain_[i]->unsignalled_before = chain_[i - 1];
    }
  }

  void post_chain(work_queue& queue, pending_work& work) {
    if (chain_.empty()) return;
    std::size_t accepted = 0;
    const int refusal = &queue == &sends_ ? connection().post(std::span(send_chain_), &accepted)
                                          : connection().post(std::span(receive_chain_), &accepted);
    work.outstanding_ += accepted;
    if (refusal == 0) return;
    const errc code = refusal == EOPNOTSUPP ? errc::not_supported : errc::device_error;
    const std::size_t index = chain_[std::min(accepted, chain_.size() - 1)]->index;
    // Only an operation that the device lacks, with nothing before it in the call, does no harm.
    if (refusal == EOPNOTSUPP && accepted == 0)
      throw failure(work, index, code, errno_text(refusal));
    fail(failure(work, index, code, errno_text(refusal)));
  }

  void discard_chain(work_queue& queue) noexcept {
    for (work_slot* slot : chain_) release(queue, *slot);
  }

  void release(work_queue& queue, work_slot& slot) noexcept {
    memory_.release(slot.memory);
    queue.slots.give_back(slot);
  }

  static void finish_if_done(work_queue& queue, pending_work& work) noexcept {
    if (work.next_ < work.size() || work.outstanding_ > 0) return;
    queue.posted.erase(work);
    finish(work);
  }

  static void finish(pending_work& work) noexcept {
    if (work.is_batch()) work.params_.batch->end_use();
    work.finish();
  }

  bool advance(std::span<const ibv_wc> done) noexcept override {
    if (done.empty()) return false;
    std::optional<error> cause;
    bool only_flushes = true;
    for (const ibv_wc& entry : done) {
      std::optional<error> fault = complete(entry);
      if (!fault || !only_flushes) continue;
      // Flushed requests may come before their cause.
      only_flushes = entry.status == IBV_WC_WR_FLUSH_ERR;
      if (!cause || !only_flushes) cause = std::move(fault);
    }
    if (cause) fail(*cause);
    post_waiting();
    return true;
  }

  /// Handles one completion. If it returns an error, the queue pair must fail.
  std::optional<error> complete(const ibv_wc& entry) noexcept {
    const std::uint64_t id = entry.wr_id & ~verbs_connection::unsignalled;
    work_slot* receive = receives_.slots.find(id);
    work_slot* slot = receive != nullptr ? receive : sends_.slots.find(id);
    if (slot == nullptr) {
      return failure(errc::device_error, "a request completed that the queue pair did not post");
    }
    pending_work& work = *slot->work;
    if (entry.status != IBV_WC_SUCCESS) {
      return failure(work, slot->index, code_of_status(entry.status),
                     completion_text(entry.status));
    }
    const ibv_wc_opcode expected = completion_opcode(work.at(slot->index).what);
    const bool peer_wrote = receive != nullptr && entry.opcode == IBV_WC_RECV_RDMA_WITH_IMM;
    if (entry.opcode != expected && !peer_wrote) {
      return failure(work, slot->index, errc::device_error, wrong_opcode_text(entry, expected));
    }
    if (entry.opcode == IBV_WC_RECV && entry.byte_len > slot->memory.size) {
      return failure(work, slot->index, errc::message_too_long, "the message was cut short");
    }
    if (receive != nullptr) {
      complete_receive(*slot, entry);
    } else if (id == entry.wr_id) {
      complete_sends(*slot);
    }
    return std::nullopt;
  }

  static errc code_of_status(ibv_wc_status status) noexcept {
    if (status == IBV_WC_RETRY_EXC_ERR) return errc::peer_lost;
    if (status == IBV_WC_LOC_LEN_ERR) return errc::message_too_long;
    return status == IBV_WC_REM_ACCESS_ERR ? errc::access_denied : errc::device_error;
  }

  /// Completes `last` and the unsignalled requests before it.
  void complete_sends(work_slot& last) noexcept {
    pending_work& work = *last.work;
    for (work_slot* slot = &last; slot != nullptr; slot = slot->unsignalled_before) {
      if (slot->memory.stage != nullptr) {
        const work_request request = work.at(slot->index);
        if (request.fills_memory()) memory_.unstage(request, slot->memory, slot->memory.size);
      }
      release(sends_, *slot);
      --work.outstanding_;
    }
    finish_if_done(sends_, work);
  }

  void complete_receive(work_slot& slot, const ibv_wc& entry) noexcept {
    pending_work& work = *slot.work;
    const work_request request = work.at(slot.index);
    const auto mismatch = [&](std::string_view what) {
      if (!work.failure_) work.failure_ = failure(work, slot.index, errc::type_mismatch, what);
    };
    verbs::completion& result = *request.received = {};
    if ((entry.wc_flags & IBV_WC_WITH_IMM) != 0) result.immediate = ntohl(entry.imm_data);
    if (entry.opcode == IBV_WC_RECV) {
      memory_.unstage(request, slot.memory, entry.byte_len);
      result.size = entry.byte_len / request.element_size;
      if (entry.byte_len % request.element_size != 0) {
        mismatch(concat("a message of ", entry.byte_len, " bytes is not made of ",
                        request.element_size, "-byte elements"));
      }
    } else {
      result.what = verbs::completion::kind::write;
      if (!connection().facts().info.usb4) result.bytes_written = entry.byte_len;
      if (request.what == verb::recv) {
        mismatch(concat(wrong_opcode_text(entry, IBV_WC_RECV), ". Use recv_any."));
      }
    }
    release(receives_, slot);
    --work.outstanding_;
    finish_if_done(receives_, work);
  }

  /// Every pending operation ends with `why`, once the device can no longer touch its memory.
  void fail(const error& why) noexcept {
    if (failure_) return;
    failure_ = why;
    if (state_ != state::connecting) connection().halt();  // That would wait for the connect.
    if (begin_fence()) on_fenced();
  }

  void on_broken(std::string_view reason) noexcept override {
    fail(failure(errc::device_error, reason));
  }

  void on_fenced() noexcept override {
    for (work_queue* queue : {&receives_, &sends_}) {
      queue->slots.abandon();
      for (auto* operations : {&queue->posted, &queue->waiting}) {
        while (pending_work* work = operations->pop_front()) {
          if (!work->failure_) work->failure_ = failure_;
          finish(*work);
        }
      }
    }
  }

  state state_ = state::fresh;
  retry_timer retry_{*this};
  work_rules rules_{connection()};
  work_memory memory_{connection()};
  work_queue sends_{work_slots(options().send_depth, 0xa5)};
  work_queue receives_{work_slots(options().receive_depth, 0xc3)};
  std::optional<error> failure_;

  // The requests of one call to the device.
  std::vector<work_slot*> chain_;
  std::vector<ibv_send_wr> send_chain_;
  std::vector<ibv_recv_wr> receive_chain_;
  std::vector<ibv_sge> sges_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
