// Post, poll and arm: the calls that libibverbs makes through a context's table of functions.

#include <cerrno>
#include <cstring>
#include <utility>

#include "world.hpp"

namespace model {
namespace {

std::optional<frame::type> frame_for(ibv_wr_opcode opcode, features offers) {
  if (opcode == IBV_WR_SEND) return frame::type::send;
  if (offers == features::send_only) return std::nullopt;
  if (opcode == IBV_WR_SEND_WITH_IMM) return frame::type::send;
  if (opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
    return frame::type::write;
  if (offers != features::all) return std::nullopt;
  if (opcode == IBV_WR_RDMA_READ) return frame::type::read;
  return opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? frame::type::fetch_add : frame::type::compare_swap;
}

/// Copies inline data, which needs no key and may change as soon as the post returns.
int copy_inline(world& all, const queue_pair& pair, send_request& sent) {
  std::vector<std::byte> bytes;
  for (const ibv_sge& piece : std::exchange(sent.pieces, {})) {
    const auto* source = reinterpret_cast<const std::byte*>(piece.addr);
    bytes.insert(bytes.end(), source, source + piece.length);
  }
  if (is_usb4(*pair.end) || sent.request.fetches() ||
      bytes.size() > pair.capacity.max_inline_data) {
    return all.breach("a send has inline data that was not granted", EOPNOTSUPP);
  }
  ++all.host_of(pair.context).calls.inline_sends;
  sent.request.length = static_cast<std::uint32_t>(bytes.size());
  sent.request.bytes = std::make_shared<std::vector<std::byte>>(std::move(bytes));
  return 0;
}

/// Checks a request's memory and, unless it is a READ, copies it as the driver does at the post.
int gather(world& all, send_request& sent) {
  const bool reading = sent.request.fetches();
  std::vector<std::byte> bytes;
  std::uint64_t length = 0;
  for (const ibv_sge& piece : sent.pieces) {
    if (!all.registrations.contains(piece.lkey)) {
      return all.breach("a send request has an unknown lkey", EINVAL);
    }
    const std::byte* source = all.resolve(piece.lkey, piece.addr, piece.length, 0);
    if (source == nullptr) {
      return all.breach("a send request reaches outside its registration", EFAULT);
    }
    if (reading && !all.resolve(piece.lkey, piece.addr, piece.length, IBV_ACCESS_LOCAL_WRITE)) {
      return all.breach("the target of a READ is not writable", EACCES);
    }
    length += piece.length;
    if (length > max_message) return all.breach("a message is longer than 16 MiB", EMSGSIZE);
    if (!reading) bytes.insert(bytes.end(), source, source + piece.length);
  }
  sent.request.length = static_cast<std::uint32_t>(length);
  if (!reading) sent.request.bytes = std::make_shared<std::vector<std::byte>>(std::move(bytes));
  return 0;
}

int check_send(world& all, const queue_pair& pair, const ibv_send_wr& request) {
  if (pair.post_failed) return all.breach("a send was posted after a post had failed", EINVAL);
  if (pair.condition == IBV_QPS_ERR) {
    return EINVAL;  // Refused, not flushed. The program may not know yet, so it is no breach.
  }
  if (pair.condition != IBV_QPS_RTS) return all.breach("a send was posted before RTS", EINVAL);
  if ((request.send_flags & IBV_SEND_SIGNALED) == 0 && is_usb4(*pair.end)) {
    return all.breach("a send is unsignalled, so even its failure would go unreported", EINVAL);
  }
  if (request.opcode > (has_atomics(*pair.end) ? IBV_WR_ATOMIC_FETCH_AND_ADD : IBV_WR_RDMA_READ)) {
    return all.breach("an operation that the driver lacks was posted", EOPNOTSUPP);
  }
  if (request.opcode >= IBV_WR_RDMA_READ && pair.qp_type == IBV_QPT_UC) {
    return all.breach("a READ or an atomic was posted on UC", EINVAL);
  }
  if (request.num_sge < 0 || std::uint32_t(request.num_sge) > pair.capacity.max_send_sge) {
    return all.breach("a send has too many pieces", EINVAL);
  }
  if ((is_usb4(*pair.end) ? pair.sends.size() : pair.places_taken) >= pair.capacity.max_send_wr) {
    return all.breach("a send queue was overfilled", ENOMEM);
  }
  const bool connected = is_up(*pair.end) && pair.end->rails[pair.rail].present;
  return !connected && is_usb4(*pair.end) ? ENOTCONN : 0;
}

int post_one_send(world& all, queue_pair& pair, const ibv_send_wr& request) {
  if (const int refusal = check_send(all, pair, request)) return refusal;
  const cable_plan& plan = pair.end->link->plan;
  const auto what = frame_for(request.opcode, plan.offers);
  if (!what) return EOPNOTSUPP;
  send_request sent;
  sent.id = request.wr_id;
  sent.pieces.assign(request.sg_list, request.sg_list + request.num_sge);
  sent.request.what = *what;
  sent.request.address = request.wr.rdma.remote_addr;
  sent.request.rkey = request.wr.rdma.rkey;
  sent.signalled = (request.send_flags & IBV_SEND_SIGNALED) != 0;
  if (request.opcode == IBV_WR_SEND_WITH_IMM || request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM) {
    sent.request.immediate = request.imm_data;
  }
  const bool is_inline = (request.send_flags & IBV_SEND_INLINE) != 0;
  if (const int refusal = is_inline ? copy_inline(all, pair, sent) : gather(all, sent))
    return refusal;
  if (request.opcode > IBV_WR_RDMA_READ) {
    sent.request.rkey = request.wr.atomic.rkey;
    sent.request.compare_or_add = request.wr.atomic.compare_add;
    sent.request.swap = request.wr.atomic.swap;
    if (sent.request.length != 8 || sent.request.address % 8 != 0) {
      return all.breach("an atomic is not on 8 aligned bytes", EINVAL);
    }
  }
  if (request.opcode == IBV_WR_RDMA_WRITE && sent.request.length == 0) {
    return all.breach("an empty WRITE would fail the queue pair", EINVAL);
  }
  sent.request.psn = pair.next_psn;
  pair.next_psn = (pair.next_psn + 1) & psn_mask;
  sent.due = clock::now() + ack_timeout(pair);
  const bool never_retried = *what == frame::type::read && plan.kind == family::usb4;
  sent.retries_left = never_retried ? 0 : pair.settings.retry_cnt;
  sent.acknowledged = !is_acknowledged(pair);
  ++pair.places_taken;
  pair.sends.push_back(std::move(sent));
  all.transmit_queued(pair);
  if (!is_acknowledged(pair)) all.complete_acknowledged(pair, false);
  return 0;
}

int post_one_receive(world& all, queue_pair& pair, const ibv_recv_wr& request) {
  if (pair.condition == IBV_QPS_ERR) return EINVAL;
  if (pair.condition == IBV_QPS_RESET) {
    return all.breach("a receive was posted before INIT", EINVAL);
  }
  if (request.num_sge < 0 || std::uint32_t(request.num_sge) > pair.capacity.max_recv_sge ||
      (request.num_sge > 1 && is_usb4(*pair.end))) {
    return all.breach("a receive has several pieces: four are reported, one works", EINVAL);
  }
  if (pair.receives.size() >= pair.capacity.max_recv_wr) {
    return all.breach("a receive queue was overfilled", ENOMEM);
  }
  const std::vector<ibv_sge> pieces(request.sg_list, request.sg_list + request.num_sge);
  for (const ibv_sge& piece : pieces) {
    if (all.resolve(piece.lkey, piece.addr, piece.length, IBV_ACCESS_LOCAL_WRITE) == nullptr) {
      return all.breach("a receive names memory that is not registered for writing", EFAULT);
    }
  }
  pair.receives.push_back({request.wr_id, pieces});
  return 0;
}

/// A retransmission reads the buffer again, so it must not change until the program has polled.
void check_unchanged(world& all, const completion& done) {
  std::size_t offset = 0;
  for (const ibv_sge& piece : done.sources) {
    const std::byte* now = all.resolve(piece.lkey, piece.addr, piece.length, 0);
    if (now != nullptr && piece.length != 0 &&
        std::memcmp(now, done.posted->data() + offset, piece.length) != 0) {
      all.breach("a send buffer changed before its completion was polled");
    }
    offset += piece.length;
  }
}

}  // namespace

int post_send(ibv_qp* pair, ibv_send_wr* request, ibv_send_wr** refused) {
  world& all = *active();
  const std::scoped_lock lock(all.mutex);
  ++all.host_of(pair->context).calls.post_send;
  auto& own = *static_cast<queue_pair*>(pair);
  int result = 0;
  for (; request != nullptr && result == 0; request = request->next) {
    result = post_one_send(all, own, *request);
    if (result != 0) {
      *refused = request;
      // Only an unsupported operation is turned away before it has used up a PSN.
      own.post_failed = own.post_failed || result != EOPNOTSUPP;
    }
  }
  all.deliver();
  return result;
}

int post_recv(ibv_qp* pair, ibv_recv_wr* request, ibv_recv_wr** refused) {
  world& all = *active();
  const std::scoped_lock lock(all.mutex);
  ++all.host_of(pair->context).calls.post_recv;
  for (; request != nullptr; request = request->next) {
    if (const int result = post_one_receive(all, *static_cast<queue_pair*>(pair), *request)) {
      *refused = request;
      return result;
    }
  }
  return 0;
}

int poll_cq(ibv_cq* queue, int room, ibv_wc* entries) {
  world& all = *active();
  const std::scoped_lock lock(all.mutex);
  auto& own = *static_cast<completion_queue*>(queue);
  if (own.overflowed) return -1;
  host& owner = all.host_of(queue->context);
  int count = 0;
  for (; count < room && !own.entries.empty(); own.entries.pop_front()) {
    const completion& done = own.entries.front();
    if (done.posted) check_unchanged(all, done);
    if (done.frees != 0) owner.queue_pairs.at(done.entry.qp_num).places_taken -= done.frees;
    entries[count++] = done.entry;
  }
  owner.calls.completions += static_cast<std::uint64_t>(count);
  ++(count == 0 ? owner.calls.empty_poll : owner.calls.poll);
  return count;
}

int req_notify_cq(ibv_cq* queue, int /*solicited_only, which the driver ignores*/) {
  world& all = *active();
  const std::scoped_lock lock(all.mutex);
  ++all.host_of(queue->context).calls.arm;
  static_cast<completion_queue*>(queue)->armed = true;  // Says nothing of what is already queued.
  return 0;
}

}  // namespace model
