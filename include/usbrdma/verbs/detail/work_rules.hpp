#pragma once

// What a raw queue pair's request must satisfy, and the verbs opcodes that it has.

#include <functional>

#include <usbrdma/verbs/detail/connection.hpp>
#include <usbrdma/verbs/detail/work_request.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Finds the mistakes in requests. Its errors do not name the device or the request.
class work_rules {
 public:
  explicit work_rules(const verbs_connection& connection)
      : connection_(&connection),
        read_sges_(connection.domain().device().attributes().max_sge_rd) {}

  void check(const work_request& request) const {
    if (request.fills_memory() && !request.is_receive()) check_fetch(request);
    if (request.memory.is_list()) check_list(request);
    if (request.is_receive()) return;
    const std::size_t size = request.memory.size_bytes();
    if (const std::size_t most = connection_->facts().max_message; size > most) {
      throw error(errc::message_too_long, concat("it has ", size_text(size),
                                                 ", and the device's limit is ", size_text(most)));
    }
    if (request.is_one_sided()) check_remote(request, size / request.element_size);
  }

 private:
  /// For READ and atomics. The USB4 driver would take a READ on UC.
  void check_fetch(const work_request& request) const {
    const verbs::queue_pair_options& options = connection_->options();
    if (options.type == verbs::queue_pair_type::uc) {
      throw error(errc::not_supported, "a UC queue pair has only SEND and WRITE");
    }
    if (request.is_atomic() && !connection_->facts().info.atomics) {
      throw error(errc::not_supported, "the device has no atomics");
    }
    if (options.max_reads == 0U)
      throw error(errc::not_supported, "the queue pair's max_reads is 0");
  }

  void check_list(const work_request& request) const {
    const local_buffers& list = request.memory;
    const verbs::queue_pair_options& options = connection_->options();
    const std::uint32_t most = request.is_receive() ? *options.receive_sges : *options.send_sges;
    if (list.count() > most) {
      throw error(errc::invalid_argument,
                  concat(list.count(), " buffers, but the queue pair's ",
                         request.is_receive() ? "receive_sges" : "send_sges", " is ", most));
    }
    if (request.what == verb::read && std::cmp_greater(list.count(), std::max(read_sges_, 1))) {
      throw error(
          errc::invalid_argument,
          concat(list.count(), " buffers, but the device's limit for a READ is ", read_sges_));
    }
    if (!request.fills_memory()) return;
    for (std::size_t later = 1; later < list.count(); ++later) {
      for (std::size_t earlier = 0; earlier < later; ++earlier) {
        if (!overlap(list[earlier], list[later])) continue;
        throw error(errc::invalid_argument,
                    concat("buffers ", earlier, " and ", later, " overlap"));
      }
    }
  }

  static bool overlap(const_bytes one, const_bytes other) noexcept {
    const std::less<> below;
    return !one.empty() && !other.empty() && below(one.data(), other.data() + other.size()) &&
           below(other.data(), one.data() + one.size());
  }

  static void check_remote(const work_request& request, std::size_t elements) {
    if (request.far.key > UINT32_MAX) {
      throw error(errc::invalid_argument, "the remote's key is not an rkey");
    }
    if (elements != request.far.elements) {
      throw error(errc::out_of_range, concat(elements, " elements here, but ", request.far.elements,
                                             " there. Slice the longer."));
    }
    if (request.is_atomic() && request.far.address % sizeof(std::uint64_t) != 0) {
      throw error(errc::invalid_argument, "the remote address is not aligned to 8 bytes");
    }
  }

  const verbs_connection* connection_;
  int read_sges_;
};

/// An unsignalled request for the send queue, with no memory yet.
inline ibv_send_wr to_verbs(const work_request& request) noexcept {
  ibv_send_wr made{};
  const auto key = static_cast<std::uint32_t>(request.far.key);
  if (request.is_atomic()) {
    made.opcode =
        request.what == verb::fetch_add ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_ATOMIC_CMP_AND_SWP;
    made.wr.atomic = {request.far.address, request.compare_or_add, request.swap, key};
    return made;
  }
  made.wr.rdma = {request.far.address, key};
  if (request.immediate) made.imm_data = htonl(static_cast<std::uint32_t>(*request.immediate));
  if (request.what == verb::send) {
    made.opcode = request.immediate ? IBV_WR_SEND_WITH_IMM : IBV_WR_SEND;
  } else if (request.what == verb::write) {
    made.opcode = request.immediate ? IBV_WR_RDMA_WRITE_WITH_IMM : IBV_WR_RDMA_WRITE;
  } else {
    made.opcode = IBV_WR_RDMA_READ;
  }
  return made;
}

/// The opcode of a request's completion. A receive may also have IBV_WC_RECV_RDMA_WITH_IMM.
inline ibv_wc_opcode completion_opcode(verb what) noexcept {
  constexpr std::array opcodes{IBV_WC_SEND,      IBV_WC_RDMA_WRITE, IBV_WC_RDMA_READ,
                               IBV_WC_FETCH_ADD, IBV_WC_COMP_SWAP,  IBV_WC_RECV,
                               IBV_WC_RECV};
  return opcodes.at(static_cast<std::size_t>(what));
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
