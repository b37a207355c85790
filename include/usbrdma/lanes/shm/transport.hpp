#pragma once

// Finds and opens shared-memory lanes. On the connection that the channel provides:
//
//   accepting side:  version, the number of its local socket, a nonce
//   connecting side: (on the local socket: the nonce and the shared file)  then its token
//   accepting side:  its token, and whether it can read the connecting side's memory
//   connecting side: whether it can read the accepting side's memory

#include <sys/stat.h>

#include <memory>
#include <string>
#include <vector>

#include <usbrdma/lanes/shm/lane.hpp>
#include <usbrdma/lanes/shm/socket.hpp>
#include <usbrdma/lanes/transport.hpp>
#include <usbrdma/memory/numa.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class shm_transport final : public transport {
 public:
  explicit shm_transport(event_loop& loop) : loop_(&loop) {}

  [[gnu::cold]] survey_result survey() override {
    if (host_id_.empty()) return {};
    record_writer details;
    details.put(shm_version).put(host_id_);
    return {.endpoints = {{.kind = lane_kind::shm,
                           .name = "",
                           .wire = std::string(every_wire),
                           .details = details.data()}}};
  }

  [[gnu::cold]] std::vector<pairing> pair(std::span<const endpoint> local,
                                          std::span<const endpoint> remote,
                                          std::span<const pairing> /*wires*/) override {
    if (local.empty() || remote.empty() || local[0].details != remote[0].details) return {};
    return {{local[0], remote[0], true}};
  }

  task<std::unique_ptr<lane>> dial(record_socket& control, const pairing& /*ends*/) override {
    return make_lane(connect_handshake(control));
  }

  task<std::unique_ptr<lane>> answer(record_socket& control, const pairing& /*ends*/) override {
    return make_lane(accept_handshake(control));
  }

  [[gnu::cold]] static task<shm_connection> connect_handshake(record_socket& control) {
    record_reader socket_details = co_await control.receive();
    if (socket_details.get<std::uint32_t>("shared memory version") != shm_version) {
      throw error(errc::version_mismatch, "the peer lays out shared memory in another way");
    }
    descriptor socket = shm_address(socket_details.get<std::uint64_t>("socket number")).connect();
    const descriptor file = shm_segment::make_file();
    shm_greeting::send(socket, socket_details.get<shm_nonce>("nonce"), file);
    shm_connection connection = make_connection(file, 0, std::move(socket));

    record_writer own_token;
    own_token.put(connection.token->token());
    co_await control.send(own_token);
    record_reader reply = co_await control.receive();
    try_reading(connection, reply);
    read_single_copy_flag(connection, reply);

    record_writer confirmation;
    confirmation.put(std::uint8_t{connection.peer.has_value()});
    co_await control.send(confirmation);
    co_return connection;
  }

  [[gnu::cold]] static task<shm_connection> accept_handshake(record_socket& control) {
    const auto number = random_value<std::uint64_t>();
    const auto nonce = random_value<shm_nonce>();
    const descriptor listening = shm_address(number).listen();
    record_writer socket_details;
    socket_details.put(shm_version).put(number).put(nonce);
    co_await control.send(socket_details);

    record_reader request = co_await control.receive();
    shm_greeting::accepted_peer accepted = shm_greeting::accept(listening, nonce);
    shm_connection connection = make_connection(accepted.file, 1, std::move(accepted.socket));
    accepted.file = {};
    try_reading(connection, request);

    record_writer reply;
    reply.put(connection.token->token()).put(std::uint8_t{connection.peer.has_value()});
    co_await control.send(reply);
    record_reader confirmation = co_await control.receive();
    read_single_copy_flag(connection, confirmation);
    co_return connection;
  }

 private:
  /// Equal for two processes that share a running kernel and a network namespace.
  static std::string own_host_id() {
    const std::optional<std::string> boot = read_attribute("/proc/sys/kernel/random/boot_id");
    struct stat network{};
    if (!boot || ::stat("/proc/thread-self/ns/net", &network) != 0) return {};
    return concat(*boot, "/", network.st_ino);
  }

  [[gnu::cold]] task<std::unique_ptr<lane>> make_lane(task<shm_connection> handshake) const {
    shm_connection connection = co_await std::move(handshake);
    const std::string huge_pages =
        read_attribute("/sys/kernel/mm/transparent_hugepage/enabled").value_or("[never]");
    // On small pages the ring is faster.
    if (huge_pages.find("[never]") != std::string::npos) connection.token.reset();
    co_return std::make_unique<shm_lane>(*loop_, std::move(connection));
  }

  static shm_connection make_connection(const descriptor& file, std::size_t side,
                                        descriptor socket) {
    return {shm_segment(file), side, std::move(socket),
            shm_token_page(random_value<std::uint64_t>()), std::nullopt};
  }

  static void try_reading(shm_connection& connection, record_reader& from_peer) {
    const shm_peer_memory peer{peer_process(connection.socket), from_peer.get<shm_token>("token")};
    if (peer.process != 0 && peer.copy({}, 0)) {
      connection.peer = peer;
    } else {
      log(log_level::info, "shared memory: large messages are copied twice, because this process ",
          "may not read its peer's memory (see kernel.yama.ptrace_scope)");
    }
  }

  static void read_single_copy_flag(shm_connection& connection, record_reader& from_peer) {
    if (from_peer.get<std::uint8_t>("single copy", 1) == 0) connection.token.reset();
  }

  event_loop* loop_;
  std::string host_id_ = own_host_id();
};

inline constexpr lane_kind_traits shm_traits{lane_kind::shm, transport_service<shm_transport>};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
