#pragma once

// The lane over an RDMA queue pair.

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/lanes/verbs/pool.hpp>
#include <usbrdma/protocol/lane.hpp>
#include <usbrdma/verbs/detail/driver.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// What the handshake found out about the far end of a queue pair.
struct verbs_parameters {
  pipe_shape peer_slots;
  std::size_t max_message = 0;
  bool writes = false;
  bool reads = false;
  /// Set if long messages are to be written into the peer's slots.
  std::optional<slot_access> peer_access;
  pipe_trailer own_trailer_base = 0;
};

/// A lane over one RC queue pair. All that the engine hands it between two flushes, pipe messages
/// and direct transfers alike, goes to the device in one call and in that order.
class verbs_lane final : public lane, public verbs_driver, flusher {
 public:
  static constexpr std::uint32_t direct_depth = 128;
  static constexpr std::uint32_t send_depth = (2 * pipe_sender::max_in_flight) + direct_depth;
  static constexpr std::uint32_t receive_depth = pipe_shape::most_slots;

  /// Posts the receives. The peer must not send before it has heard that this is done.
  verbs_lane(event_loop& loop, shared_connection connected, std::unique_ptr<pipe_pool> pool,
             const verbs_parameters& parameters)
      : verbs_driver(loop, std::move(connected)),
        pool_(std::move(pool)),
        parameters_(parameters),
        traits_(traits_for(parameters, connection().facts())),
        sender_(pool_->ring(), pool_->ring_segment(), parameters.peer_slots.slots,
                largest_message(parameters, connection().facts())),
        receiver_(pool_->slots(), pool_->shape()) {
    batch_.reserve(send_depth);
    for (std::uint32_t slot = 0; slot < direct_depth; ++slot) free_transfers_.push_back(slot);
    post_receives();
    if (!failure_.empty()) throw error(errc::device_error, failure_);
  }

  ~verbs_lane() override {
    loop().cancel_flush(*this);
    if (handed_over_) finish_fence();
  }

  /// Call when the handshake is over. From then on the device may access users' memory, so the
  /// destructor waits for the fence.
  void hand_over() noexcept { handed_over_ = true; }

  lane_traits traits() const noexcept override { return traits_; }

  void start(lane_sink& sink) noexcept override {
    sink_ = &sink;
    expect_work();
  }

  std::size_t send(std::span<const const_bytes> parts) noexcept override {
    std::size_t taken = 0;
    for (const_bytes part : parts) {
      while (!part.empty()) {
        if (!healthy() || !(sender_.is_open() || open_message(pipe_sender::purpose::data))) {
          wants_room_ = true;
          return taken;
        }
        const std::size_t count = sender_.append(part);
        taken += count;
        part = part.subspan(count);
        if (!part.empty()) close_message();
      }
    }
    return taken;
  }

  void post(const direct_transfer& transfer) noexcept override {
    if (!healthy()) return;
    ensure(!free_transfers_.empty(), "no more direct transfers are posted than the lane allows");
    close_message();
    const std::uint32_t slot = free_transfers_.back();
    free_transfers_.pop_back();
    const bool writing = transfer.what == direct_transfer::way::write;
    cookies_.at(slot) = transfer.cookie;
    direct_opcodes_.at(slot) = writing ? IBV_WC_RDMA_WRITE : IBV_WC_RDMA_READ;
    add(writing ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ, request_id(kind::direct, slot),
        sge_of(transfer.local, transfer.local_key), transfer.remote_address, transfer.remote_key);
  }

  void flush() noexcept override {
    if (!healthy()) return;
    if (!sender_.is_open() && receiver_.owes_credits()) open_message(pipe_sender::purpose::credits);
    close_message();
    if (batch_.empty()) return;
    const int refusal = connection().post(std::span(batch_));
    batch_.clear();
    if (refusal != 0) note_failure(concat("ibv_post_send: ", errno_text(refusal)));
    if (sink_ != nullptr) expect_work();
  }

  bool reaches_far_end() const noexcept override {
    return healthy() && !wants_room_ && sender_.released(sender_.last());
  }

  const registration* registration_for(const_bytes memory, region_use use) noexcept override {
    if (!live() || traits_.max_direct == 0) return nullptr;
    const registration* keys = connection().domain().registration_for(memory, use);
    return keys != nullptr && keys->is_ready() ? keys : nullptr;
  }

  std::shared_ptr<registration> expose(bytes memory, access rights) noexcept override {
    if (!live() || traits_.max_direct == 0 || memory.empty()) return nullptr;
    return connection().domain().start_exposing(memory, rights);
  }

  bool fence() noexcept override {
    loop().cancel_flush(*this);
    if (live()) connection().halt();
    return begin_fence();
  }

  void await_fence() noexcept override { finish_fence(); }

 private:
  enum class kind : std::uint8_t { message, slot_write, direct, receive };

  /// A message whose acknowledgement by the peer's device shows that the peer has not fenced.
  struct probe {
    std::uint32_t message = 0;
    time_point unanswered_at;
    time_point awaited_until;
  };

  /// How long received messages may be delivered without a probe. A peer that cancels a write waits
  /// about twice this for an answer, and then fences the lane.
  static constexpr duration stale_after = std::chrono::milliseconds(25);

  static lane_traits traits_for(const verbs_parameters& parameters,
                                const port_facts& facts) noexcept {
    constexpr std::size_t best_transfer = 1 << 20;
    constexpr std::chrono::milliseconds after_resends(300);  // Each takes 67-134 ms.
    // On USB4 each request costs system calls at both ends, so even a slow lane gets a window that
    // holds full-size messages.
    const std::size_t pool_window = facts.info.usb4 ? parameters.peer_slots.size() * 3 / 4 : 0;
    return {.max_direct = parameters.writes ? std::min(best_transfer, parameters.max_message) : 0,
            .direct_depth = parameters.writes ? direct_depth : 0,
            .direct_reads = parameters.writes && parameters.reads,
            .least_window = parameters.writes ? 3 * best_transfer : pool_window,
            .silence_limit = after_resends};
  }

  static std::size_t largest_message(const verbs_parameters& parameters,
                                     const port_facts& facts) noexcept {
    const std::size_t slot =
        std::min<std::size_t>(parameters.peer_slots.slot_size, parameters.max_message);
    return facts.info.usb4 ? slot - (slot % usb4_frame) : slot;
  }

  static std::uint64_t request_id(kind what, std::uint64_t value) noexcept {
    return (value << 2) | static_cast<std::uint64_t>(what);
  }

  bool healthy() const noexcept { return live() && failure_.empty(); }

  /// Records a failure. The sink is told later, from the loop, since this may run inside a call
  /// that the sink made.
  void note_failure(std::string_view reason) noexcept {
    if (failure_.empty()) failure_ = concat(connection().name(), ": ", reason);
  }

  bool open_message(pipe_sender::purpose why) noexcept {
    if (!sender_.can_open(why)) return false;
    sender_.open();
    return true;
  }

  void close_message() noexcept {
    if (!sender_.is_open()) return;
    if (parameters_.peer_access && sender_.size() > usb4_frame) {
      return write_message(*parameters_.peer_access);
    }
    const const_bytes message = sender_.close(receiver_.announce());
    add(IBV_WR_SEND, request_id(kind::message, sender_.last()), pool_->sge(message));
    if (message.size() <= connection().max_inline()) batch_.back().send_flags |= IBV_SEND_INLINE;
  }

  /// Writes the open message into its slot, and sends its header with its length as immediate data.
  void write_message(const slot_access& peer) noexcept {
    const const_bytes message = sender_.close(receiver_.announce(), peer.trailer_base);
    const std::size_t slot = sender_.last() % parameters_.peer_slots.slots;
    const std::uint64_t address = peer.address + (slot * parameters_.peer_slots.slot_size);
    add(IBV_WR_RDMA_WRITE, request_id(kind::slot_write, sender_.last()),
        pool_->sge(message.subspan(sizeof(pipe_header))), address + sizeof(pipe_header),
        peer.keys.at(slot));
    add(IBV_WR_SEND_WITH_IMM, request_id(kind::message, sender_.last()),
        pool_->sge(message.first(sizeof(pipe_header))));
    batch_.back().imm_data = htonl(static_cast<std::uint32_t>(message.size()));
  }

  void add(ibv_wr_opcode opcode, std::uint64_t id, ibv_sge sge, std::uint64_t remote_address = 0,
           std::uint32_t remote_key = 0) noexcept {
    ibv_sge& kept = sges_.at(batch_.size()) = sge;
    batch_.push_back(send_request(opcode, id, kept, remote_address, remote_key));
  }

  void post_receives() noexcept {
    const std::uint32_t count = receiver_.slots_to_post();
    if (count == 0) return;
    std::array<ibv_sge, receive_depth> sges;
    std::array<ibv_recv_wr, receive_depth> requests;
    for (std::uint32_t i = 0; i < count; ++i) {
      const std::uint64_t id = request_id(kind::receive, receiver_.next_to_post());
      sges.at(i) = pool_->sge(receiver_.post_next());
      requests.at(i) = receive_request(id, sges.at(i));
    }
    const int refusal = connection().post(std::span(requests).first(count));
    if (refusal != 0) note_failure(concat("ibv_post_recv: ", errno_text(refusal)));
  }

  bool advance(std::span<const ibv_wc> done) noexcept override {
    if (reported_) return false;
    for (const ibv_wc& entry : done) {
      if (!complete(entry)) break;
    }
    const bool worked = deliver() || !done.empty();
    if (worked && healthy()) post_receives();
    // Send the credits after the engine's own flush, so that a reply from the engine can carry
    // them.
    if (worked && healthy() && receiver_.owes_credits()) loop().request_flush(*this);
    if (wants_room_ && healthy() && sender_.can_open(pipe_sender::purpose::data)) {
      wants_room_ = false;
      sink_->writable();
    }
    if (!live() || failure_.empty()) return worked;
    report_failure();
    return true;
  }

  /// Handles one completion. False if the lane has ended, and later completions must be ignored.
  bool complete(const ibv_wc& entry) noexcept {
    if (!live()) return false;
    if (entry.status != IBV_WC_SUCCESS) {
      note_failure(completion_text(entry.status));
      return false;
    }
    const auto value = static_cast<std::uint32_t>(entry.wr_id >> 2);
    const auto what = static_cast<kind>(entry.wr_id & 3);
    if (const ibv_wc_opcode expected = opcode_of(what, value); entry.opcode != expected) {
      note_failure(wrong_opcode_text(entry, expected));
      return false;
    }
    switch (what) {
      case kind::message:
      case kind::slot_write: sender_.release(value); break;
      case kind::direct:
        free_transfers_.push_back(value);
        sink_->completed(cookies_.at(value));
        break;
      case kind::receive: return accept(value, entry);
    }
    return true;
  }

  ibv_wc_opcode opcode_of(kind what, std::uint32_t value) const noexcept {
    if (what == kind::direct) return direct_opcodes_.at(value);
    if (what == kind::slot_write) return IBV_WC_RDMA_WRITE;
    return what == kind::message ? IBV_WC_SEND : IBV_WC_RECV;
  }

  bool accept(std::uint32_t number, const ibv_wc& entry) noexcept {
    const bool whole = (entry.wc_flags & IBV_WC_WITH_IMM) != 0
                           ? entry.byte_len == sizeof(pipe_header) &&
                                 receiver_.complete_written(number, ntohl(entry.imm_data),
                                                            parameters_.own_trailer_base)
                           : receiver_.complete(number, entry.byte_len);
    if (!whole) {
      note_failure("the peer sent a message that is cut short or out of sequence");
      return false;
    }
    while (const std::optional<pipe_header> header = receiver_.arrive()) {
      if (sender_.grant(header->receives_posted)) continue;
      note_failure("the peer sent an impossible count of credits");
      return false;
    }
    return true;
  }

  /// Passes received messages to the sink. Returns whether the loop should poll again.
  bool deliver() noexcept {
    if (probe_ && sender_.released(probe_->message)) {
      confirmed_at_ = probe_->unanswered_at;
      probe_.reset();
    } else if (probe_) {
      probe_->unanswered_at = std::max(probe_->unanswered_at, loop().now());
    }
    bool delivered = false;
    while (live() && receiver_.has_message() && may_deliver()) {
      const const_bytes data = receiver_.consume();
      if (!data.empty()) sink_->receive(data);
      delivered = true;
    }
    if (delivered) probed_since_delivery_ = false;
    if (!receiver_.has_message()) confirmed_at_ = std::max(confirmed_at_, loop().now());
    return delivered || probe_.has_value();
  }

  /// Whether received messages may go to the sink now. Ones that have waited for long may hold
  /// writes that the peer has since cancelled by fencing. A fenced queue pair acknowledges nothing,
  /// so this sends a probe, whose acknowledgement shows that the peer has not fenced.
  bool may_deliver() noexcept {
    if (!sink_->may_have_stale_writes() || clock::now() - confirmed_at_ < stale_after) return true;
    if (probe_ || !healthy()) return false;
    if (!sender_.is_open() && !open_message(pipe_sender::purpose::probe)) return false;
    const time_point now = clock::now();
    flush();
    const bool urgent = std::exchange(probed_since_delivery_, true) ||
                        !sender_.can_open(pipe_sender::purpose::probe);
    probe_ = probe{sender_.last(), now, urgent ? now + (stale_after / 2) : now};
    return false;
  }

  /// If the program computes for long after every pass, each probe's acknowledgement would be stale
  /// by the time that the loop saw it. So for a second probe in a row, or the last one that there
  /// is credit for, the lane polls for the acknowledgement without returning to the loop.
  bool must_poll_again() const noexcept override {
    return probe_ && healthy() && clock::now() < probe_->awaited_until;
  }

  void report_failure() noexcept {
    if (!std::exchange(reported_, true)) sink_->failed({failure_});
  }

  void on_broken(std::string_view reason) noexcept override {
    note_failure(reason);
    report_failure();
  }

  void on_fenced() noexcept override {
    if (sink_ != nullptr) sink_->fenced();
  }

  std::unique_ptr<pipe_pool> pool_;
  verbs_parameters parameters_;
  lane_traits traits_;
  pipe_sender sender_;
  pipe_receiver receiver_;
  lane_sink* sink_ = nullptr;
  bool handed_over_ = false;
  bool wants_room_ = false;

  std::vector<ibv_send_wr> batch_;
  std::array<ibv_sge, send_depth> sges_{};
  std::array<void*, direct_depth> cookies_{};
  std::array<ibv_wc_opcode, direct_depth> direct_opcodes_{};
  std::vector<std::uint32_t> free_transfers_;

  /// The last time at which the peer was known not to have cancelled the messages that wait here.
  time_point confirmed_at_ = loop().now();
  std::optional<probe> probe_;
  bool probed_since_delivery_ = false;

  std::string failure_;
  bool reported_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
