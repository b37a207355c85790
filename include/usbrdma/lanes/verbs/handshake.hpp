#pragma once

// Opens a verbs lane. The two sides run the same steps, and wait for each other after each one:
//
//   1. make a queue pair and a pool, and exchange a `verbs_hello`, which holds a nonce
//   2. connect, and post one receive
//   3. try WRITE, and on a card READ; then send a full-size message that holds the peer's nonce
//   4. check what arrived, and post the lane's receives

#include <array>
#include <memory>
#include <optional>

#include <usbrdma/io/detail/loop/sleep.hpp>
#include <usbrdma/lanes/verbs/hello.hpp>
#include <usbrdma/lanes/verbs/lane.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A new queue pair with its buffers. Making one blocks, so do that in the blocking pool. The
/// destructor runs on the loop's thread, and sends a queue pair that no lane has taken back to the
/// blocking pool to be destroyed.
class verbs_resources {
 public:
  verbs_resources(event_loop& loop, const std::shared_ptr<verbs_domain>& domain, port_facts facts)
      : loop_(&loop) {
    const bool usb4 = facts.info.usb4;
    if (usb4) domain->await_closing();
    const verbs::queue_pair_options options{.send_depth = verbs_lane::send_depth,
                                            .receive_depth = verbs_lane::receive_depth,
                                            .send_sges = 1,
                                            .receive_sges = 1};
    connection = std::make_shared<verbs_connection>(domain, std::move(facts), options);
    pool = std::make_unique<pipe_pool>(*connection);
    // On USB4 everything goes through the pool: see `pipe_pool`. Without a scratch page, the peer
    // uses neither WRITE nor READ on users' memory.
    if (!usb4) add_scratch();
  }

  verbs_resources(verbs_resources&&) noexcept = default;

  ~verbs_resources() {
    if (connection) destroy_off_loop(*loop_, connection);
  }

  shared_connection connection;
  std::unique_ptr<pipe_pool> pool;
  /// A page on which the peer may try WRITE and READ, or null.
  pinned_buffer* scratch = nullptr;

 private:
  void add_scratch() {
    constexpr unsigned remote = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    try {
      scratch = &connection->add_buffer(2 * sizeof(verbs_nonce), IBV_ACCESS_LOCAL_WRITE | remote);
    } catch (const error& refusal) {
      announce("a verbs lane works with SEND alone, because of ", refusal.what());
    }
  }

  event_loop* loop_;
};

class verbs_handshake : verbs_resources, immovable {
 public:
  enum class role : std::uint8_t { connecting, accepting };

  verbs_handshake(event_loop& loop, record_socket& control, role side, verbs_resources made,
                  unsigned gid_variant)
      : verbs_resources(std::move(made)), loop_(&loop), control_(&control), side_(side) {
    own_.gid_variant = static_cast<std::uint8_t>(gid_variant);
  }

  /// `received` is the peer's hello, if that has been read already.
  [[gnu::cold]] task<std::unique_ptr<lane>> run(std::optional<record_reader>& received) {
    record_writer hello;
    make_hello().write(hello);
    co_await control_->send(hello);
    if (!received) {
      record_reader answer = co_await control_->receive();
      received = std::move(answer);
    }
    peer_ = verbs_hello::read(*received);

    const record_writer nothing;
    co_await connect();
    post_receive();
    co_await exchange(nothing);

    co_await try_direct_transfers();
    if (post_slot_write()) {
      co_await expect(step::write, "a first WRITE");
      parameters_.peer_access = peer_.slot_keys;
    }
    post_probe();
    co_await expect(step::send, "a full-size probe");
    record_writer abilities;
    abilities.put(static_cast<std::uint8_t>(parameters_.writes));
    abilities.put(static_cast<std::uint8_t>(parameters_.reads));
    record_reader reply = co_await exchange(abilities);
    const bool peer_wrote = reply.get<std::uint8_t>("writes", 1) != 0;
    const bool peer_read = reply.get<std::uint8_t>("reads", 1) != 0;

    co_await expect(step::receive, "receiving a full-size probe");
    check_probe(peer_wrote);
    parameters_.writes = parameters_.writes && peer_wrote;
    parameters_.reads = parameters_.reads && peer_read;
    auto opened =
        std::make_unique<verbs_lane>(*loop_, std::move(connection), std::move(pool), parameters_);
    co_await exchange(nothing);
    opened->hand_over();
    co_return opened;
  }

 private:
  enum class step : std::uint8_t { write, read, send, receive };

  /// The opcode of each step's completion.
  static constexpr std::array opcodes{IBV_WC_RDMA_WRITE, IBV_WC_RDMA_READ, IBV_WC_SEND,
                                      IBV_WC_RECV};

  // The scratch page: the nonce that the peer reads, then the one that it writes.
  static constexpr std::size_t written_at = sizeof(verbs_nonce);

  task<record_reader> exchange(const record_writer& ours) {
    co_await control_->send(ours);
    co_return co_await control_->receive();
  }

  error failure(std::string_view what) const {
    return {errc::device_error, concat(connection->name(), ": ", what)};
  }

  const verbs_hello& make_hello() {
    const port_facts& facts = connection->facts();
    own_.port = offer_of(facts);
    own_.address = connection->local(facts.gids.front());
    own_.slots = pool->shape();
    own_.max_message = facts.max_message;
    own_.max_reads = facts.max_reads;
    own_.nonce = random_value<verbs_nonce>();
    if (facts.needs_global_route) own_.features |= verbs_hello::needs_global_route;
    if (facts.info.usb4) {
      own_.features |= verbs_hello::writable_slots;
      parameters_.own_trailer_base = random_value<pipe_trailer>();
      own_.slot_keys = pool->access_for_peer(parameters_.own_trailer_base);
    }
    if (scratch != nullptr) {
      std::ranges::copy(own_.nonce, scratch->memory().begin());
      own_.scratch_address = reinterpret_cast<std::uintptr_t>(scratch->memory().data());
      own_.scratch_key = scratch->remote_key();
    }
    return own_;
  }

  [[gnu::cold]] task<> connect() {
    const bool is_connecting = side_ == role::connecting;
    const verbs_hello& connecting = is_connecting ? own_ : peer_;
    const std::vector<gid_choice> choices =
        gid_choices(connecting.port, is_connecting ? peer_.port : own_.port);
    if (choices.empty()) {
      throw failure(concat("none of ", gids_text(own_.port), " is on a link with the peer's ",
                           gids_text(peer_.port)));
    }
    const std::size_t variant = peer_.has(verbs_hello::gid_variants) ? connecting.gid_variant : 0;
    const gid_choice choice = choices[variant % choices.size()];
    const gid_entry source =
        connection->facts().gids.at(is_connecting ? choice.connecting : choice.accepting);
    peer_.address.gid =
        peer_.port.gids.at(is_connecting ? choice.accepting : choice.connecting).value;
    if (peer_.has(verbs_hello::needs_global_route)) connection->require_global_route();
    route_ = concat("from ", gid_text(source.value), " to ", gid_text(peer_.address.gid),
                    " with MTU ", std::min(own_.address.mtu, peer_.address.mtu));
    parameters_.peer_slots = peer_.slots;
    parameters_.max_message = std::min(own_.max_message, peer_.max_message);
    connection->limit_reads(std::min(own_.max_reads, peer_.max_reads));
    return connect_off_loop(connection, peer_.address, source);
  }

  void post_receive() {
    ibv_sge sge = pool->sge(pool->slots().first(probe_size()));
    ibv_recv_wr request = receive_request(static_cast<std::uint64_t>(step::receive), sge);
    const int refusal = connection->post(std::span(&request, 1));
    if (refusal != 0) throw verbs_failure(connection->name(), "ibv_post_recv", refusal);
  }

  /// False if the device does not have the operation.
  bool post(step which, ibv_wr_opcode opcode, const_bytes memory, std::uint64_t remote_address = 0,
            std::uint32_t remote_key = 0) {
    ibv_sge sge = pool->sge(memory);
    ibv_send_wr request =
        send_request(opcode, static_cast<std::uint64_t>(which), sge, remote_address, remote_key);
    const int refusal = connection->post(std::span(&request, 1));
    if (refusal == 0 || (refusal == EOPNOTSUPP && opcode != IBV_WR_SEND)) return refusal == 0;
    throw verbs_failure(connection->name(), "ibv_post_send", refusal);
  }

  /// Polls until `which` completes, and throws unless it has succeeded. Most devices report an
  /// unanswered request within half a second, but not all, so this has its own time limit.
  [[gnu::cold]] task<> expect(step which, const char* what) {
    const std::optional<ibv_wc>& awaited = completions_.at(static_cast<std::size_t>(which));
    const time_point limit = clock::now() + std::chrono::milliseconds(1500);
    duration pause = std::chrono::microseconds(20);
    for (;;) {
      const bool late = clock::now() > limit;
      std::array<ibv_wc, 4> done{};
      const int count = connection->poll(done);
      if (count < 0) throw failure("the completion queue has failed");
      for (const ibv_wc& entry : std::span(done).first(static_cast<std::size_t>(count))) {
        completions_.at(entry.wr_id) = entry;
      }
      if (awaited || late) break;
      co_await sleep(pause);
      pause = std::min<duration>(pause * 2, std::chrono::milliseconds(5));
    }
    const ibv_wc_status status = awaited ? awaited->status : IBV_WC_RESP_TIMEOUT_ERR;
    if (status == IBV_WC_SUCCESS) {
      const ibv_wc_opcode expected = opcodes.at(static_cast<std::size_t>(which));
      if (awaited->opcode == expected) co_return;
      throw failure(concat(what, " ", route_, " failed: ", wrong_opcode_text(*awaited, expected)));
    }
    // If the USB4 driver neither completes nor fails a request, it is waiting for credits that it
    // has leaked.
    const bool wedged = status == IBV_WC_RESP_TIMEOUT_ERR && own_.port.usb4;
    throw failure(wedged ? concat(what, " never left. The rail is wedged: replug the cable")
                         : concat(what, " ", route_, " failed: ", completion_text(status)));
  }

  /// Tries a WRITE and a READ, because no query tells whether a device supports them.
  [[gnu::cold]] task<> try_direct_transfers() {
    if (scratch == nullptr || peer_.scratch_address == 0) co_return;
    const bytes nonce = pool->ring().first(sizeof(verbs_nonce));
    std::ranges::copy(peer_.nonce, nonce.begin());
    parameters_.writes = post(step::write, IBV_WR_RDMA_WRITE, nonce,
                              peer_.scratch_address + written_at, peer_.scratch_key);
    if (!parameters_.writes) co_return;
    co_await expect(step::write, "a first WRITE");

    std::ranges::fill(nonce, std::byte{0});
    if (std::min(own_.max_reads, peer_.max_reads) == 0) co_return;
    if (!post(step::read, IBV_WR_RDMA_READ, nonce, peer_.scratch_address, peer_.scratch_key))
      co_return;
    co_await expect(step::read, "a first READ");
    parameters_.reads = std::ranges::equal(nonce, peer_.nonce);
  }

  /// On USB4, posts a WRITE to the peer's last slot, which the probe does not use. False if not.
  bool post_slot_write() {
    if (!own_.port.usb4 || !peer_.has(verbs_hello::writable_slots)) return false;
    const std::size_t last = peer_.slots.slots - 1;
    const std::uint64_t address = peer_.slot_keys.address + (last * peer_.slots.slot_size);
    return post(step::write, IBV_WR_RDMA_WRITE, pool->ring().first(1), address,
                peer_.slot_keys.keys.at(last));
  }

  /// At least one packet of the largest MTU, so that a path that drops those is found out now.
  std::size_t probe_size() const {
    return std::min({own_.slots.slot_size, peer_.slots.slot_size, verbs_hello::basic_slot});
  }

  void post_probe() {
    const bytes probe = pool->ring().first(probe_size());
    for (std::size_t i = 0; i < probe.size(); ++i)
      probe[i] = peer_.nonce.at(i % sizeof(verbs_nonce));
    // Writing into slots also needs immediate data.
    if (!parameters_.peer_access || !post(step::send, IBV_WR_SEND_WITH_IMM, probe)) {
      parameters_.peer_access.reset();
      post(step::send, IBV_WR_SEND, probe);
    }
  }

  void check_probe(bool peer_wrote) const {
    bool intact = completions_.back()->byte_len == probe_size();
    for (std::size_t i = 0; intact && i < probe_size(); ++i) {
      intact = pool->slots()[i] == own_.nonce.at(i % sizeof(verbs_nonce));
    }
    if (!intact) throw failure(concat("the probe ", route_, " does not hold our nonce"));
    if (!peer_wrote || scratch == nullptr) return;
    // The lane relies on a WRITE being in place before a later SEND arrives.
    if (!std::ranges::equal(scratch->memory().subspan(written_at), own_.nonce)) {
      throw failure("a WRITE was not in place when the SEND that followed it arrived");
    }
  }

  event_loop* loop_;
  record_socket* control_;
  role side_;
  verbs_hello own_;
  verbs_hello peer_;
  verbs_parameters parameters_;
  std::string route_;
  std::array<std::optional<ibv_wc>, 4> completions_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
