#pragma once

// One queue pair: creating, connecting, posting to, polling and destroying it.

#include <fcntl.h>
#include <sys/random.h>

#include <bit>
#include <list>
#include <mutex>
#include <span>
#include <thread>

#include <usbrdma/core/detail/time.hpp>
#include <usbrdma/verbs/connection.hpp>
#include <usbrdma/verbs/detail/domain.hpp>
#include <usbrdma/verbs/detail/pair_options.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The name of the first field of `peer` that no device would give, or null.
inline const char* malformed_field(const verbs::endpoint& peer) noexcept {
  constexpr std::uint32_t most = 0xff'ffff;
  if (peer.queue_pair_number < 2 || peer.queue_pair_number > most) return "queue_pair_number";
  if (peer.psn > most) return "psn";
  if (peer.mtu < 256 || peer.mtu > 4096 || !std::has_single_bit(peer.mtu)) return "mtu";
  return nullptr;
}

/// A queue pair with its completion queue and the buffers that its requests use. It does not
/// depend on an event loop. One thread posts and polls; `connect` and `destroy` can block, and may
/// run on another.
///
/// Callers signal the last request of each post, and on USB4 every one. They never have more
/// requests unpolled than the depths, so the completion queue cannot overflow.
class verbs_connection : immovable {
 public:
  /// The bit that the id of an unsignalled request has, and no other.
  static constexpr std::uint64_t unsignalled = std::uint64_t{1} << 63;

  verbs_connection(std::shared_ptr<verbs_domain> domain, port_facts facts,
                   const verbs::queue_pair_options& options)
      : domain_(std::move(domain)),
        facts_(std::move(facts)),
        options_(complete_options(options, facts_, domain_->device().attributes())) {
    ibv_context* opened = domain_->device().context();
    channel_ = own_result(ibv_create_comp_channel(opened), name(), "ibv_create_comp_channel");
    channel_mark_ = close_on_fork(channel_->fd);
    check(::fcntl(channel_->fd, F_SETFL, O_NONBLOCK), "fcntl");
    const auto completions = static_cast<int>(options_.send_depth + options_.receive_depth);
    queue_ = own_result(ibv_create_cq(opened, completions, nullptr, channel_.get(), 0), name(),
                        "ibv_create_cq");
    create_pair();
    number_ = pair_->qp_num;

    // Queue pair numbers repeat after a reboot, so only a random first PSN tells old frames from
    // new.
    std::uint32_t random = 0;
    check(::getrandom(&random, sizeof random, 0), "getrandom");
    options_.psn = options_.psn.value_or(random & largest_psn);
    ibv_qp_attr initial{};
    initial.port_num = facts_.info.port;
    initial.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
    if (is_reliable()) initial.qp_access_flags |= IBV_ACCESS_REMOTE_READ;
    if (is_reliable() && facts_.info.atomics) initial.qp_access_flags |= IBV_ACCESS_REMOTE_ATOMIC;
    move_to(IBV_QPS_INIT, initial, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, "INIT");
  }

  ~verbs_connection() { destroy(); }

  const port_facts& facts() const noexcept { return facts_; }
  /// Every field has a value.
  const verbs::queue_pair_options& options() const noexcept { return options_; }
  const std::string& name() const noexcept { return facts_.info.name; }
  verbs_domain& domain() const noexcept { return *domain_; }
  int event_descriptor() const noexcept { return channel_->fd; }
  ibv_qp* native_pair() const noexcept { return pair_.get(); }

  verbs::endpoint local(const gid_entry& source) const noexcept {
    return {source.value, number_, *options_.psn, facts_.lid,
            static_cast<std::uint16_t>(*options_.mtu)};
  }

  /// A registered buffer that lasts as long as the queue pair.
  pinned_buffer& add_buffer(std::size_t size, unsigned flags = local_write_access,
                            std::size_t segment = SIZE_MAX) {
    return buffers_.emplace_back(domain_->device(), size, flags, segment);
  }

  /// The largest SEND that the device takes inside its request. Zero on USB4.
  std::size_t max_inline() const noexcept { return *options_.max_inline; }

  /// For a peer that only a global route header reaches. Call it before `connect`.
  void require_global_route() noexcept { facts_.needs_global_route = true; }

  /// Sets how many READs may be under way in each direction. Call it before `connect`.
  void limit_reads(std::uint8_t most) noexcept {
    options_.max_reads = options_.max_peer_reads = most;
  }

  /// Blocks while the kernel resolves the peer's address. Receives may be posted meanwhile.
  void connect(const verbs::endpoint& peer, const gid_entry& source) {
    const std::lock_guard lock(mutex_);
    if (!pair_) throw cancellation("connect");
    // The kernel refuses an attribute that the type of queue pair does not have.
    const auto if_reliable = [this](int mask) { return is_reliable() ? mask : 0; };
    ibv_qp_attr settings{};
    const std::uint32_t mtu = std::min<std::uint32_t>(peer.mtu, *options_.mtu);
    settings.path_mtu = static_cast<ibv_mtu>(std::countr_zero(mtu / 128));
    settings.dest_qp_num = peer.queue_pair_number;
    settings.rq_psn = peer.psn;
    settings.max_dest_rd_atomic = static_cast<std::uint8_t>(*options_.max_peer_reads);
    settings.min_rnr_timer = rnr_delay_code(options_.rnr_delay);
    settings.ah_attr = route_to(peer, source);
    move_to(IBV_QPS_RTR, settings,
            IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                if_reliable(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
            concat("RTR (from ", gid_text(source.value), " to ", gid_text(peer.gid), ")"));

    settings.timeout = ack_timeout_code(options_.timeout);
    settings.retry_cnt = static_cast<std::uint8_t>(options_.retry_count);
    settings.rnr_retry = static_cast<std::uint8_t>(options_.rnr_retry);
    settings.sq_psn = *options_.psn;
    settings.max_rd_atomic = static_cast<std::uint8_t>(*options_.max_reads);
    move_to(IBV_QPS_RTS, settings,
            IBV_QP_SQ_PSN | if_reliable(IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                        IBV_QP_MAX_QP_RD_ATOMIC),
            "RTS");
  }

  /// Posts `requests` in one call, and returns zero or an errno. After any error but EOPNOTSUPP the
  /// queue pair must not be used again, because the USB4 driver may have used up a sequence number.
  /// `accepted` gets the count of those that the device took, or may have taken.
  template <class Request>
  int post(std::span<Request> requests, std::size_t* accepted = nullptr) noexcept {
    for (Request& request : requests) request.next = &request + 1;
    requests.back().next = nullptr;
    Request* refused = requests.data();
    const int result = post_chain(requests.data(), &refused);
    const bool named = result != 0 && refused >= requests.data() && refused <= &requests.back();
    if (named) requests = requests.first(static_cast<std::size_t>(refused - requests.data()));
    if (result == 0 || named) unpolled_ += count_signalled(requests);
    if (accepted != nullptr) *accepted = requests.size();
    return result < 0 ? errno : result;
  }

  /// How many of `room` were filled, or a negative number if the queue has failed.
  int poll(std::span<ibv_wc> room) noexcept {
    const int count = ibv_poll_cq(queue_.get(), static_cast<int>(room.size()), room.data());
    if (count <= 0) return count;
    unpolled_ -= std::min(unpolled_, count_signalled(room.first(static_cast<std::size_t>(count))));
    return count;
  }

  /// Asks for one event at the next completion. Those that are already queued raise none.
  bool request_event() noexcept { return ibv_req_notify_cq(queue_.get(), 0) == 0; }

  /// Takes an event off the descriptor, if there is one. False if the device has gone.
  bool take_event() noexcept {
    ibv_cq* queue = nullptr;
    void* unused = nullptr;
    errno = 0;
    if (ibv_get_cq_event(channel_.get(), &queue, &unused) != 0) {
      return errno == EAGAIN || errno == EINTR;
    }
    ibv_ack_cq_events(queue, 1);
    return true;
  }

  /// Moves to the error state, in which the device neither sends nor accepts anything.
  void halt() noexcept {
    const std::lock_guard lock(mutex_);
    halt_locked();
  }

  /// Says that `destroy` will soon be called on another thread.
  void begin_closing() noexcept {
    domain_->begin_closing();
    closing_ = true;
  }

  /// Halts, drains and destroys the queue pair and lets go of the device. On return nothing can
  /// touch memory through it. A second caller waits for the first.
  void destroy() noexcept {
    const std::lock_guard lock(mutex_);
    halt_locked();
    if (pair_) drain();
    pair_.reset();
    if (std::exchange(closing_, false)) domain_->end_closing();
    queue_.reset();
    channel_mark_ = {};
    channel_.reset();
    buffers_.clear();
    domain_.reset();
  }

 private:
  bool is_reliable() const noexcept { return options_.type == verbs::queue_pair_type::rc; }

  /// For requests or completions. A card reports an unsignalled request if it fails.
  template <class Entry>
  static std::size_t count_signalled(std::span<Entry> entries) noexcept {
    std::size_t count = 0;
    for (const Entry& entry : entries) count += (entry.wr_id & unsignalled) == 0 ? 1 : 0;
    return count;
  }

  // No call tells how much inline data a device has, and some refuse a request for more.
  void create_pair() {
    if (const std::optional<std::uint32_t> wanted = options_.max_inline) {
      if (try_create_pair(*wanted) && max_inline() >= *wanted) {
        options_.max_inline = wanted;
        return;
      }
      // If no inline data will do either, the fault lies elsewhere.
      if (pair_ || try_create_pair(0)) {
        throw error(errc::invalid_argument, concat(name(), ": max_inline is ", *wanted,
                                                   ", which is more than the device grants"));
      }
    } else if (try_create_pair(220) || try_create_pair(96) || try_create_pair(0)) {
      return;
    }
    throw verbs_failure(name(), "ibv_create_qp", EINVAL);
  }

  /// False if the device finds the request invalid. Throws for any other refusal.
  bool try_create_pair(std::uint32_t inline_bytes) {
    ibv_qp_init_attr wanted{};
    wanted.send_cq = wanted.recv_cq = queue_.get();
    wanted.cap = {options_.send_depth, options_.receive_depth, *options_.send_sges,
                  *options_.receive_sges, inline_bytes};
    wanted.qp_type = is_reliable() ? IBV_QPT_RC : IBV_QPT_UC;
    ibv_qp* made = ibv_create_qp(domain_->device().pd(), &wanted);
    if (made == nullptr && errno == EINVAL) return false;
    pair_ = own_result(made, name(), "ibv_create_qp");
    // The USB4 driver has no inline data, whatever its userspace provider reports.
    options_.max_inline = facts_.info.usb4 ? 0 : wanted.cap.max_inline_data;
    return true;
  }

  int post_chain(ibv_send_wr* first, ibv_send_wr** refused) noexcept {
    return ibv_post_send(pair_.get(), first, refused);
  }

  int post_chain(ibv_recv_wr* first, ibv_recv_wr** refused) noexcept {
    return ibv_post_recv(pair_.get(), first, refused);
  }

  ibv_ah_attr route_to(const verbs::endpoint& peer, const gid_entry& source) const noexcept {
    ibv_ah_attr route{};
    route.port_num = facts_.info.port;
    route.dlid = peer.lid;
    route.sl = static_cast<std::uint8_t>(*options_.service_level);
    if (facts_.infiniband && !facts_.needs_global_route) return route;
    route.is_global = 1;
    route.grh.traffic_class = static_cast<std::uint8_t>(*options_.traffic_class);
    route.grh.sgid_index = source.index;
    route.grh.hop_limit = static_cast<std::uint8_t>(options_.hop_limit);
    // The USB4 driver ignores the destination GID, but the kernel still resolves it. So use our own
    // GID, which always resolves, even when the two hosts share no network.
    std::ranges::copy(facts_.info.usb4 ? source.value : peer.gid, route.grh.dgid.raw);
    return route;
  }

  void move_to(ibv_qp_state state, ibv_qp_attr settings, int mask, std::string_view label) {
    settings.qp_state = state;
    const int failure = ibv_modify_qp(pair_.get(), &settings, mask | IBV_QP_STATE);
    if (failure != 0) throw verbs_failure(name(), concat("ibv_modify_qp to ", label), failure);
  }

  void halt_locked() noexcept {
    if (!pair_ || std::exchange(halted_, true)) return;
    ibv_qp_attr settings{};
    settings.qp_state = IBV_QPS_ERR;
    // This fails only on a device that has been removed. That accesses no memory and flushes no
    // requests, so there is nothing to drain.
    if (ibv_modify_qp(pair_.get(), &settings, IBV_QP_STATE) != 0) unpolled_ = 0;
  }

  // Waits for every signalled request to complete or be flushed, and empties the queue. It counts
  // completions, because the usual marker request cannot be posted to a failed USB4 queue pair.
  void drain() noexcept {
    const time_point limit = clock::now() + std::chrono::seconds(1);
    std::array<ibv_wc, 64> flushed{};
    while (clock::now() < limit) {
      const int count = poll(flushed);
      if (count < 0 || (count == 0 && unpolled_ == 0)) return;
      if (count == 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  }

  std::shared_ptr<verbs_domain> domain_;
  port_facts facts_;
  verbs::queue_pair_options options_;
  std::list<pinned_buffer> buffers_;
  verbs_handle<ibv_comp_channel> channel_;
  close_on_fork channel_mark_;
  verbs_handle<ibv_cq> queue_;
  verbs_handle<ibv_qp> pair_;
  std::uint32_t number_ = 0;
  std::size_t unpolled_ = 0;
  bool halted_ = false;
  bool closing_ = false;
  std::mutex mutex_;
};

/// A signalled request for `sge`, which must stay where it is until the request is posted.
inline ibv_send_wr send_request(ibv_wr_opcode opcode, std::uint64_t id, ibv_sge& sge,
                                std::uint64_t remote_address = 0,
                                std::uint32_t remote_key = 0) noexcept {
  ibv_send_wr request{};
  request.wr_id = id;
  request.sg_list = &sge;
  request.num_sge = sge.length == 0 ? 0 : 1;
  request.opcode = opcode;
  request.send_flags = IBV_SEND_SIGNALED;
  request.wr.rdma.remote_addr = remote_address;
  request.wr.rdma.rkey = remote_key;
  return request;
}

inline ibv_recv_wr receive_request(std::uint64_t id, ibv_sge& sge) noexcept {
  return {id, nullptr, &sge, sge.length == 0 ? 0 : 1};
}

/// The text of a failed completion's status, with an explanation of the common ones.
inline std::string completion_text(ibv_wc_status status) {
  const std::string_view text = ibv_wc_status_str(status);
  if (status == IBV_WC_RETRY_EXC_ERR) return concat("the peer does not answer (", text, ")");
  if (status == IBV_WC_WR_FLUSH_ERR) return concat("the queue pair has failed (", text, ")");
  return std::string(text);
}

/// Why a successful completion is not that of a request with the opcode `expected`.
[[gnu::cold]] inline std::string wrong_opcode_text(const ibv_wc& entry, ibv_wc_opcode expected) {
  if (entry.opcode == IBV_WC_RECV_RDMA_WITH_IMM && expected == IBV_WC_RECV) {
    return "the peer sent a WRITE with immediate data in place of a message";
  }
  return concat("a completion has opcode ", static_cast<int>(entry.opcode), ", not ",
                static_cast<int>(expected));
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
