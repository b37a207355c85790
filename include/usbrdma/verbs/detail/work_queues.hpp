#pragma once

// The state behind `verbs::queue_pair`: one work request for each awaited operation.

#include <cstring>
#include <memory>
#include <optional>
#include <vector>

#include <usbrdma/verbs/detail/driver.hpp>
#include <usbrdma/verbs/detail/pending_work.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class work_queues final : public verbs_driver {
 public:
  work_queues(event_loop& loop, shared_connection connection, std::uint32_t depth)
      : verbs_driver(loop, std::move(connection)), depth_(depth) {}

  ~work_queues() { finish_fence(); }

  verbs::endpoint local() const noexcept {
    return connection().local(connection().facts().gids.front());
  }

  static task<> connect(std::shared_ptr<work_queues> self, verbs::endpoint peer) {
    if (const char* field = malformed_field(peer)) {
      throw error(errc::invalid_argument, concat("connect: the peer's ", field, " is not valid"));
    }
    if (self->failure_) throw error(*self->failure_);
    if (self->state_ != state::fresh) {
      throw error(errc::invalid_argument, "connect: a queue pair connects only once");
    }
    self->state_ = state::connecting;
    const port_facts& facts = self->connection().facts();
    // We cannot know how many READs the peer can answer at a time. Four is safe with every card.
    const std::uint8_t reads = std::min<std::uint8_t>(facts.max_reads, 4);
    try {
      co_await connect_off_loop(self->share_connection(), peer, facts.gids.front(), reads);
    } catch (const error& failure) {
      self->fail(self->failure(errc::device_error, failure.what()));
      throw;
    }
    if (self->failure_) throw error(*self->failure_);
    self->state_ = state::connected;
  }

  /// Throws for a mistake in the call, which leaves the queue pair as it was.
  void submit(pending_work& work) {
    const work_request& request = work.request_;
    check_request(request);
    const bool one_sided = request.what == verb::write || request.what == verb::read;
    if (one_sided && request.memory.empty()) return work.finish();  // USB4 refuses an empty WRITE.
    side& queue = side_of(work);
    queue.waiting.push_back(work);
    post_waiting(queue);
  }

  /// Cancels `work` by failing the queue pair, since a device cannot cancel a single request.
  void cancel(pending_work& work) noexcept {
    poll();  // A request that has already completed is not cancelled.
    if (!work.unfinished()) return;
    const char* step = name_of(work.request_.what);
    if (!work.failure_) work.failure_ = cancellation(step);
    fail(
        failure(errc::device_error, concat("the queue pair failed when a ", step, " was stopped")));
  }

  void close() noexcept {
    if (!failure_) failure_ = cancellation(concat(connection().name(), ": queue pair"));
    loop().timers().clear(retry_);
    finish_fence();
    on_fenced();
  }

 private:
  enum class state : std::uint8_t { fresh, connecting, connected };

  struct side {
    list<pending_work, pending_work> waiting;
    list<pending_work, pending_work> posted;
    std::uint32_t posted_count = 0;
  };

  /// Retries a request that waits for its region to be registered.
  struct retry_timer final : detail::timer {
    explicit retry_timer(work_queues& queues) : owner(&queues) {}

    void on_expiry() noexcept override {
      owner->post_waiting(owner->receives_);
      owner->post_waiting(owner->sends_);
    }

    work_queues* owner;
  };

  static constexpr duration retry_period = std::chrono::microseconds(200);

  side& side_of(const pending_work& work) noexcept {
    return work.request_.what == verb::recv ? receives_ : sends_;
  }

  error failure(errc code, std::string_view what) const {
    return {code, concat(connection().name(), ": ", what)};
  }

  void check_request(const work_request& request) const {
    if (failure_) throw error(*failure_);
    const char* step = name_of(request.what);
    if (state_ != state::connected) {
      throw failure(errc::invalid_argument, concat(step, ": the queue pair is not connected"));
    }
    const std::size_t size = request.memory.size();
    const std::size_t most = connection().facts().max_message;
    if (request.what != verb::recv && size > most) {
      throw failure(errc::message_too_long, concat(step, " of ", size_text(size),
                                                   ": the device's limit is ", size_text(most)));
    }
    if (request.what == verb::send || request.what == verb::recv) return;
    if (request.remote_key > UINT32_MAX) {
      throw failure(errc::invalid_argument, concat(step, ": the remote's key is not an rkey"));
    }
    if (size / request.element_size != request.remote_count) {
      throw failure(errc::out_of_range,
                    concat(step, ": ", size / request.element_size, " elements here, but ",
                           request.remote_count, " there. Slice the longer."));
    }
  }

  /// Finds registered memory for the request: the caller's region, or else a buffer of ours. Only
  /// posted requests have one, so the depth bounds their number. False if the request must wait
  /// until its region is registered.
  bool locate(pending_work& work) {
    bytes memory = work.request_.memory;
    memory = memory.first(std::min(memory.size(), connection().facts().max_message));
    if (memory.empty()) return true;
    verbs_domain& domain = connection().domain();
    const bool large = memory.size() > largest_registration_on_loop;
    const registration* keys = domain.registration_for(memory, region_use::local);
    if (keys == nullptr && large && domain.is_usb4()) {
      work.own_keys_ = domain.register_part(memory);
      keys = work.own_keys_.get();
    }
    const bool suits = keys != nullptr && (keys->writable || !work.fills_memory());
    if (suits && keys->is_ready()) {
      work.posted_ = memory;
      work.local_key_ = keys->local_key;
      return true;
    }
    if (suits && large) return false;
    try {
      work.stage_ = &take_stage(memory.size());
    } catch (const error&) {
      if (suits) return false;  // The region's registration may have used up the memlock limit.
      throw;
    }
    const bytes stage = work.stage_->memory().first(memory.size());
    if (!work.fills_memory()) std::memcpy(stage.data(), memory.data(), memory.size());
    work.posted_ = stage;
    work.local_key_ = work.stage_->local_key();
    return true;
  }

  pinned_buffer& take_stage(std::size_t size) {
    size = std::bit_ceil(std::max(size, mapping::page_size()));
    const auto found = std::ranges::find(spare_stages_, size,
                                         [](pinned_buffer* each) { return each->memory().size(); });
    if (found == spare_stages_.end()) return connection().add_buffer(size);
    pinned_buffer& stage = **found;
    spare_stages_.erase(found);
    return stage;
  }

  int post(pending_work& work, std::uint64_t id) noexcept {
    const work_request& request = work.request_;
    ibv_sge sge = sge_of(work.posted_, work.local_key_);
    if (request.what == verb::recv) {
      ibv_recv_wr posted = receive_request(id, sge);
      return connection().post(std::span(&posted, 1));
    }
    const ibv_wr_opcode opcode = request.what == verb::send    ? IBV_WR_SEND
                                 : request.what == verb::write ? IBV_WR_RDMA_WRITE
                                                               : IBV_WR_RDMA_READ;
    ibv_send_wr posted = send_request(opcode, id, sge, request.remote_address,
                                      static_cast<std::uint32_t>(request.remote_key));
    return connection().post(std::span(&posted, 1));
  }

  void post_waiting(side& queue) noexcept {
    // While a request waits for a registration, no later one may pass it, on either queue.
    while (live() && !retry_.pending() && queue.posted_count < depth_ && !queue.waiting.empty()) {
      pending_work& work = *queue.waiting.front();
      try {
        if (!locate(work)) {
          loop().timers().set(retry_, clock::now() + retry_period);
          break;
        }
      } catch (const error& refusal) {
        work.failure_ = refusal;
        queue.waiting.pop_front()->finish();
        continue;
      }
      queue.posted.push_back(*queue.waiting.pop_front());
      ++queue.posted_count;
      const std::uint64_t id = ids_.add(work);
      const int refusal = post(work, id);
      if (refusal == 0) continue;
      const error why = verbs_failure(connection().name(), name_of(work.request_.what), refusal);
      if (refusal != EOPNOTSUPP) return fail(why);
      work.failure_ = why;
      release(work, id);
    }
    expect_work();
  }

  void release(pending_work& work, std::uint64_t id) noexcept {
    side& queue = side_of(work);
    ids_.remove(id);
    queue.posted.erase(work);
    --queue.posted_count;
    if (work.stage_ != nullptr) spare_stages_.push_back(work.stage_);
    work.own_keys_.reset();
    work.finish();
  }

  bool advance(std::span<const ibv_wc> done) noexcept override {
    std::optional<error> cause;
    for (const ibv_wc& entry : done) {
      pending_work* work = ids_.find(entry.wr_id);
      ensure(work != nullptr, "a completion belongs to a posted request");
      if (entry.status == IBV_WC_SUCCESS) {
        succeed(*work, entry);
      } else if (!cause || entry.status != IBV_WC_WR_FLUSH_ERR) {
        cause = explain(*work, entry.status);  // Flushed requests may come before their cause.
      }
    }
    if (cause) fail(*cause);
    if (done.empty()) return false;
    post_waiting(receives_);
    post_waiting(sends_);
    return true;
  }

  void succeed(pending_work& work, const ibv_wc& entry) noexcept {
    const work_request& request = work.request_;
    work.moved_ = work.posted_.size();
    if (request.what == verb::recv)
      work.moved_ = std::min<std::size_t>(entry.byte_len, work.moved_);
    if (work.stage_ != nullptr && work.fills_memory()) {
      std::memcpy(request.memory.data(), work.stage_->memory().data(), work.moved_);
    }
    release(work, entry.wr_id);
  }

  error explain(const pending_work& work, ibv_wc_status status) const {
    errc code = errc::device_error;
    if (status == IBV_WC_RETRY_EXC_ERR) code = errc::peer_lost;
    if (status == IBV_WC_LOC_LEN_ERR) code = errc::message_too_long;
    if (status == IBV_WC_REM_ACCESS_ERR) code = errc::access_denied;
    return failure(code, concat(name_of(work.request_.what), ": ", completion_text(status)));
  }

  /// Every pending operation ends with `why`, once the device can no longer touch its memory.
  void fail(const error& why) noexcept {
    if (failure_) return;
    failure_ = why;
    if (state_ == state::connected) connection().halt();
    if (begin_fence()) on_fenced();
  }

  void on_broken(std::string_view reason) noexcept override {
    fail(failure(errc::device_error, reason));
  }

  void on_fenced() noexcept override {
    for (auto* queue : {&receives_.posted, &receives_.waiting, &sends_.posted, &sends_.waiting}) {
      while (pending_work* work = queue->pop_front()) {
        if (!work->failure_) work->failure_ = failure_;
        work->own_keys_.reset();
        work->finish();
      }
    }
  }

  std::uint32_t depth_;
  state state_ = state::fresh;
  retry_timer retry_{*this};
  side sends_;
  side receives_;
  token_table<pending_work> ids_;
  std::vector<pinned_buffer*> spare_stages_;
  std::optional<error> failure_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
