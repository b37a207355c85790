#pragma once

// Opens a verbs lane. The two sides run the same steps, and wait for each other after each one:
//
//   1. make a queue pair and a pool, and exchange their particulars and a nonce
//   2. connect, and post one receive
//   3. try WRITE and READ, then send a full-size message that holds the peer's nonce
//   4. check what arrived, and post the lane's receives

#include <array>
#include <memory>
#include <optional>

#include <usbrdma/io/sleep.hpp>
#include <usbrdma/lanes/verbs_lane.hpp>
#include <usbrdma/lanes/verbs_pairing.hpp>

namespace usbrdma::detail {

using verbs_nonce = std::array<std::byte, 16>;

/// The record of the first step.
struct verbs_hello {
  static constexpr std::uint16_t version = 1;

  port_offer port;
  /// All but the GID, which is chosen from the two offers.
  verbs::endpoint address;
  pipe_shape slots;
  std::uint64_t max_message = 0;
  std::uint8_t max_reads = 0;
  verbs_nonce nonce{};
  /// A page on which to try WRITE and READ, or zero.
  std::uint64_t scratch_address = 0;
  std::uint32_t scratch_key = 0;

  void write(record_writer& record) const {
    record.put(version);
    port.write(record);
    record.put(address.queue_pair_number).put(address.psn).put(address.lid).put(address.mtu);
    record.put(slots.slots).put(slots.slot_size).put(max_message).put(max_reads).put(nonce);
    record.put(scratch_address).put(scratch_key);
  }

  static verbs_hello read(record_reader& record) {
    if (const auto theirs = record.get<std::uint16_t>("verbs version"); theirs != version) {
      throw error(errc::version_mismatch,
                  concat("the peer's verbs lanes have version ", theirs, ", and ours ", version));
    }
    verbs_hello hello;
    hello.port = port_offer::read(record);
    hello.address.queue_pair_number = record.get<std::uint32_t>("queue_pair_number");
    hello.address.psn = record.get<std::uint32_t>("psn");
    hello.address.lid = record.get<std::uint16_t>("lid");
    hello.address.mtu = record.get<std::uint16_t>("mtu");
    hello.slots.slots = record.get<std::uint32_t>("slots", pipe_shape::most_slots);
    hello.slots.slot_size = record.get<std::uint32_t>("slot size", pipe_shape::largest_slot);
    hello.max_message = record.get<std::uint64_t>("largest message");
    hello.max_reads = record.get<std::uint8_t>("reads");
    hello.nonce = record.get<verbs_nonce>("nonce");
    hello.scratch_address = record.get<std::uint64_t>("scratch address");
    hello.scratch_key = record.get<std::uint32_t>("scratch key");
    const char* field = malformed_field(hello.address);
    if (hello.slots.slots < pipe_shape::fewest_slots) field = "slots";
    if (hello.slots.slot_size < pipe_shape::smallest_slot) field = "slot size";
    if (hello.max_message < pipe_shape::largest_slot) field = "largest message";
    if (field != nullptr) throw record_reader::bad(field, "is out of range");
    return hello;
  }
};

class verbs_handshake : immovable {
 public:
  enum class role : std::uint8_t { dialler, answerer };

  verbs_handshake(event_loop& loop, parley& talk, role side, std::shared_ptr<verbs_domain> domain,
                  port_facts facts)
      : loop_(&loop),
        talk_(&talk),
        side_(side),
        connection_(std::make_shared<verbs_connection>(std::move(domain), std::move(facts),
                                                       verbs_lane::send_depth,
                                                       verbs_lane::receive_depth)) {}

  ~verbs_handshake() {
    if (connection_) verbs_disposal::start(*loop_, connection_, nullptr);
  }

  task<std::unique_ptr<lane>> run() {
    record_writer hello;
    introduce().write(hello);
    record_reader reply = co_await exchange(hello);
    peer_ = verbs_hello::read(reply);

    const record_writer nothing;
    co_await connect();
    co_await exchange(nothing);

    co_await try_direct_transfers();
    co_await send_probe();
    record_writer abilities;
    abilities.put(static_cast<std::uint8_t>(terms_.writes));
    abilities.put(static_cast<std::uint8_t>(terms_.reads));
    reply = co_await exchange(abilities);
    const bool peer_wrote = reply.get<std::uint8_t>("writes", 1) != 0;
    const bool peer_read = reply.get<std::uint8_t>("reads", 1) != 0;

    co_await check_probe(peer_wrote);
    terms_.writes = terms_.writes && peer_wrote;
    terms_.reads = terms_.reads && peer_read;
    auto opened =
        std::make_unique<verbs_lane>(*loop_, std::move(connection_), std::move(pool_), terms_);
    co_await exchange(nothing);
    opened->hand_over();
    co_return opened;
  }

 private:
  enum class step : std::uint8_t { write, read, send, receive };

  // The scratch page: the nonce that the peer reads, then the one that it writes.
  static constexpr std::size_t written_at = sizeof(verbs_nonce);

  task<record_reader> exchange(const record_writer& ours) {
    co_await talk_->send(ours);
    co_return co_await talk_->receive();
  }

  error failure(std::string_view what) const {
    return {errc::device_error, concat(connection_->name(), ": ", what)};
  }

  const verbs_hello& introduce() {
    const port_facts& facts = connection_->facts();
    pool_ = std::make_unique<pipe_pool>(*connection_);
    own_.port = offer_of(facts);
    own_.address = connection_->local(facts.gids.front());
    own_.slots = pool_->shape();
    own_.max_message = facts.max_message;
    own_.max_reads = facts.max_reads;
    own_.nonce = random_value<verbs_nonce>();
    try {
      constexpr unsigned remote = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
      scratch_ = &connection_->add_buffer(2 * sizeof(verbs_nonce), IBV_ACCESS_LOCAL_WRITE | remote);
      std::ranges::copy(own_.nonce, scratch_->memory().begin());
      own_.scratch_address = reinterpret_cast<std::uintptr_t>(scratch_->memory().data());
      own_.scratch_key = scratch_->remote_key();
    } catch (const error& refusal) {
      announce("a verbs lane works with SEND alone, because of ", refusal.what());
    }
    return own_;
  }

  task<> connect() {
    const bool dialling = side_ == role::dialler;
    const std::optional<gid_choice> choice =
        choose_gids(dialling ? own_.port : peer_.port, dialling ? peer_.port : own_.port);
    if (!choice) {
      throw failure(concat("none of ", gids_text(own_.port), " is on a link with the peer's ",
                           gids_text(peer_.port)));
    }
    const gid_entry source =
        connection_->facts().gids.at(dialling ? choice->dialler : choice->answerer);
    peer_.address.gid = peer_.port.gids.at(dialling ? choice->answerer : choice->dialler).value;
    route_ = concat("from ", gid_text(source.value), " to ", gid_text(peer_.address.gid),
                    " with MTU ", std::min(own_.address.mtu, peer_.address.mtu));
    terms_.peer_slots = peer_.slots;
    terms_.max_message = std::min(own_.max_message, peer_.max_message);
    co_await connect_off_loop(connection_, peer_.address, source,
                              std::min(own_.max_reads, peer_.max_reads));

    ibv_sge piece = piece_of(pool_->slots().first(probe_size()), pool_->key());
    ibv_recv_wr request = receive_request(static_cast<std::uint64_t>(step::receive), piece);
    const int refusal = connection_->post(std::span(&request, 1));
    if (refusal != 0) throw verbs_failure(connection_->name(), "ibv_post_recv", refusal);
  }

  /// False if the device does not have the operation.
  bool post(step which, ibv_wr_opcode opcode, const_bytes memory, std::size_t scratch_offset = 0) {
    ibv_sge piece = piece_of(memory, pool_->key());
    ibv_send_wr request = send_request(opcode, static_cast<std::uint64_t>(which), piece,
                                       peer_.scratch_address + scratch_offset, peer_.scratch_key);
    const int refusal = connection_->post(std::span(&request, 1));
    if (refusal == 0 || (refusal == EOPNOTSUPP && which != step::send)) return refusal == 0;
    throw verbs_failure(connection_->name(), "ibv_post_send", refusal);
  }

  /// A device that gets no answer gives up by itself in half a second, but not every device.
  task<ibv_wc_status> completion(step which) {
    const std::optional<ibv_wc>& awaited = completions_.at(static_cast<std::size_t>(which));
    const time_point limit = clock::now() + std::chrono::milliseconds(1500);
    duration pause = std::chrono::microseconds(20);
    for (;;) {
      const bool late = clock::now() > limit;
      std::array<ibv_wc, 4> done{};
      const int count = connection_->poll(done);
      if (count < 0) throw failure("the completion queue has failed");
      for (const ibv_wc& entry : std::span(done).first(static_cast<std::size_t>(count))) {
        completions_.at(entry.wr_id) = entry;
      }
      if (awaited) co_return awaited->status;
      if (late) co_return IBV_WC_RESP_TIMEOUT_ERR;
      co_await sleep(pause);
      pause = std::min<duration>(pause * 2, std::chrono::milliseconds(5));
    }
  }

  task<> expect(step which, std::string what) {
    const ibv_wc_status status = co_await completion(which);
    if (status != IBV_WC_SUCCESS) {
      throw failure(concat(what, " ", route_, " failed: ", completion_text(status)));
    }
  }

  /// Drivers of one name differ in what they have, and do not say.
  task<> try_direct_transfers() {
    if (scratch_ == nullptr || peer_.scratch_address == 0) co_return;
    const bytes nonce = pool_->ring().first(sizeof(verbs_nonce));
    std::ranges::copy(peer_.nonce, nonce.begin());
    terms_.writes = post(step::write, IBV_WR_RDMA_WRITE, nonce, written_at);
    if (!terms_.writes) co_return;
    co_await expect(step::write, "a first WRITE");

    std::ranges::fill(nonce, std::byte{0});
    if (std::min(own_.max_reads, peer_.max_reads) == 0) co_return;
    if (!post(step::read, IBV_WR_RDMA_READ, nonce)) co_return;
    // USB4 keeps the queue pair when the far end refuses a READ. The SEND will show if it did.
    const ibv_wc_status status = co_await completion(step::read);
    if (status != IBV_WC_GENERAL_ERR) co_await expect(step::read, "a first READ");
    terms_.reads = status == IBV_WC_SUCCESS && std::ranges::equal(nonce, peer_.nonce);
  }

  /// At least one packet of the largest MTU, so that a path that drops those is found out now.
  std::size_t probe_size() const { return std::min(own_.slots.slot_size, peer_.slots.slot_size); }

  task<> send_probe() {
    const bytes probe = pool_->ring().first(probe_size());
    for (std::size_t i = 0; i < probe.size(); ++i)
      probe[i] = peer_.nonce.at(i % sizeof(verbs_nonce));
    post(step::send, IBV_WR_SEND, probe);
    co_await expect(step::send, "a full-size probe");
  }

  task<> check_probe(bool peer_wrote) {
    co_await expect(step::receive, "receiving a full-size probe");
    bool intact = completions_.back()->byte_len == probe_size();
    for (std::size_t i = 0; intact && i < probe_size(); ++i) {
      intact = pool_->slots()[i] == own_.nonce.at(i % sizeof(verbs_nonce));
    }
    if (!intact) throw failure(concat("the probe ", route_, " does not hold our nonce"));
    if (!peer_wrote || scratch_ == nullptr) co_return;
    // The lane relies on this order.
    if (!std::ranges::equal(scratch_->memory().subspan(written_at), own_.nonce)) {
      throw failure("a WRITE was not in place when the SEND that followed it arrived");
    }
  }

  event_loop* loop_;
  parley* talk_;
  role side_;
  shared_connection connection_;
  std::unique_ptr<pipe_pool> pool_;
  pinned_buffer* scratch_ = nullptr;
  verbs_hello own_;
  verbs_hello peer_;
  verbs_terms terms_;
  std::string route_;
  std::array<std::optional<ibv_wc>, 4> completions_;
};

}  // namespace usbrdma::detail
