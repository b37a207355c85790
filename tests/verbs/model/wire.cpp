// The connection: frames, acknowledgements, retransmission and completions.

#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>
#include <utility>

#include "world.hpp"

namespace model {
namespace {

bool same_gid(const gid_row& row, const ibv_gid& gid) {
  return !row.address.empty() && std::memcmp(parse_gid(row.address).raw, gid.raw, sizeof gid) == 0;
}

/// Whether the sender's address vector and MTU take a frame to the far port. USB4 ignores both.
bool routable(const queue_pair& sender, const frame& sent) {
  const cable_plan& plan = sender.end->link->plan;
  if (plan.kind == family::usb4) return true;
  const port& far = *sender.end->far;
  const std::size_t length = sent.bytes ? sent.bytes->size() : 0;
  const std::size_t packet = std::min<std::size_t>(length, 128U << sender.settings.path_mtu);
  if (packet > plan.largest_packet || packet > (128U << far.plan.mtu)) return false;
  const ibv_ah_attr& route = sender.settings.ah_attr;
  if (plan.kind == family::infiniband) {
    return route.dlid == far.lid && (route.is_global != 0 || !far.plan.virtual_function);
  }
  const std::vector<gid_row>& own = sender.end->plan.gids.value();
  if (route.grh.sgid_index >= own.size()) return false;
  return std::ranges::any_of(far.plan.gids.value(), [&](const gid_row& row) {
    return row.answers && row.type == own[route.grh.sgid_index].type &&
           same_gid(row, route.grh.dgid);
  });
}

int frames_in(const frame& sent) {
  const std::size_t length = sent.bytes ? sent.bytes->size() : 0;
  return static_cast<int>(std::max<std::size_t>(1, (length + frame_payload - 1) / frame_payload));
}

/// How many of the frames of `sent` the cable loses. Only USB4 is modelled frame by frame.
int frames_lost(world& all, const queue_pair& sender, const frame& sent) {
  const int frames = is_usb4(*sender.end) ? frames_in(sent) : 1;
  if (sender.end->link->condition == cable::state::muted) return frames;
  return all.loss > 0 ? std::binomial_distribution(frames, all.loss)(all.random) : 0;
}

void notify(world& all, completion_queue& queue) {
  if (!std::exchange(queue.armed, false) || queue.channel == nullptr) return;
  if (all.suppression_period != 0 && ++all.notifications % all.suppression_period == 0) {
    ++all.suppressed;
    return;
  }
  static_cast<event_channel*>(queue.channel)->events.push_back(&queue);
  eventfd_write(queue.channel->fd, 1);
}

void enqueue(world& all, completion_queue& queue, completion done) {
  if (queue.entries.size() == static_cast<std::size_t>(queue.cqe)) {
    queue.overflowed = true;
    all.breach("a completion queue overflowed");
  } else {
    queue.entries.push_back(std::move(done));
  }
  notify(all, queue);
}

void enqueue_or_hold(world& all, completion_queue& queue, completion done) {
  if (all.reordering > 0 && std::bernoulli_distribution(all.reordering)(all.random)) {
    queue.late.emplace_back(std::move(done), std::uniform_int_distribution(1, 138)(all.random));
    return;
  }
  enqueue(all, queue, std::move(done));
  queue.late.remove_if([&](std::pair<completion, int>& held) {
    if (--held.second > 0) return false;
    enqueue(all, queue, std::move(held.first));
    return true;
  });
}

/// Queues a completion. Returns false if it was the one chosen to fail.
bool complete(world& all, const queue_pair& pair, ibv_cq* destination, completion done) {
  const bool chosen =
      done.entry.status == IBV_WC_SUCCESS && count_down(all.completions_until_failure);
  if (chosen) {
    all.struck = "a completion";
    done.entry.status = IBV_WC_GENERAL_ERR;
  }
  if (done.entry.status == IBV_WC_SUCCESS && count_down(all.completions_until_misreport)) {
    all.struck = "an opcode";
    const bool receive = done.entry.opcode == IBV_WC_RECV;
    done.entry.opcode = receive ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_BIND_MW;
  }
  if (done.entry.status != IBV_WC_SUCCESS) {  // Only the id and the status are defined.
    done.entry.opcode = static_cast<ibv_wc_opcode>(0x7f);
    done.entry.byte_len = 0xdeadbeef;
    done.posted = nullptr;
  }
  done.entry.qp_num = pair.qp_num;
  enqueue_or_hold(all, *static_cast<completion_queue*>(destination), std::move(done));
  return !chosen;
}

ibv_wc_opcode completion_opcode(frame::type what) {
  constexpr std::array opcodes{IBV_WC_SEND, IBV_WC_RDMA_WRITE, IBV_WC_FETCH_ADD, IBV_WC_COMP_SWAP,
                               IBV_WC_RDMA_READ};
  return opcodes.at(static_cast<std::size_t>(what));
}

bool complete_send(world& all, queue_pair& pair, const send_request& sent, ibv_wc_status status) {
  ++pair.unreported;
  if (!sent.signalled && status == IBV_WC_SUCCESS) return true;
  completion done{{}, sent.pieces, sent.request.bytes, std::exchange(pair.unreported, 0)};
  done.entry.wr_id = sent.id;
  done.entry.status = status;
  done.entry.byte_len = sent.request.length;
  done.entry.opcode = completion_opcode(sent.request.what);
  return complete(all, pair, pair.send_cq, std::move(done));
}

void answer(world& all, const queue_pair& pair, const frame& request, frame::type what,
            payload bytes = nullptr) {
  if (!is_acknowledged(pair)) return;
  frame reply;
  reply.what = what;
  reply.psn = request.psn;
  reply.bytes = std::move(bytes);
  all.transmit(pair, std::move(reply));
}

ibv_wc_status scatter(world& all, const queue_pair& pair, const std::vector<ibv_sge>& pieces,
                      std::span<const std::byte> bytes) {
  std::size_t room = 0;
  for (const ibv_sge& piece : pieces) room += piece.length;
  if (bytes.size() > room) return IBV_WC_LOC_LEN_ERR;
  for (const ibv_sge& piece : pieces) {
    const std::size_t size = std::min<std::size_t>(piece.length, bytes.size());
    if (size == 0) continue;
    std::byte* target = all.resolve(piece.lkey, piece.addr, size, IBV_ACCESS_LOCAL_WRITE);
    if (target == nullptr) return IBV_WC_LOC_PROT_ERR;
    all.walk_pages(pair, piece.lkey, piece.addr, size);
    std::memcpy(target, bytes.data(), size);
    bytes = bytes.subspan(size);
  }
  return IBV_WC_SUCCESS;
}

/// Uses up a receive, for a SEND or for a WRITE with immediate data that is in place.
frame::type consume_receive(world& all, queue_pair& pair, const frame& request) {
  const receive_request posted = std::move(pair.receives.front());
  pair.receives.pop_front();
  completion done;
  done.entry.wr_id = posted.id;
  done.entry.byte_len = request.length;
  done.entry.imm_data = request.immediate.value_or(0);
  done.entry.wc_flags = request.immediate ? IBV_WC_WITH_IMM : 0;
  if (request.what == frame::type::write) {
    done.entry.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
    if (is_usb4(*pair.end)) done.entry.byte_len = 0;
  } else {
    done.entry.opcode = IBV_WC_RECV;
    done.entry.status = scatter(all, pair, posted.pieces, *request.bytes);
    if (done.entry.status == IBV_WC_SUCCESS) pair.end->link->carried.sent += request.length;
  }
  const bool fits = done.entry.status == IBV_WC_SUCCESS;
  if (!complete(all, pair, pair.recv_cq, done)) all.fail(pair);
  return fits ? frame::type::ack : frame::type::refusal;
}

void apply_atomic(const frame& request, std::byte* target) {
  std::uint64_t value = 0;
  std::memcpy(&value, target, sizeof value);
  if (request.what == frame::type::fetch_add) {
    value += request.compare_or_add;
  } else if (value == request.compare_or_add) {
    value = request.swap;
  }
  std::memcpy(target, &value, sizeof value);
}

void execute(world& all, queue_pair& pair, const frame& request) {
  if ((request.what == frame::type::send || request.immediate) && pair.receives.empty()) {
    if (is_acknowledged(pair)) all.breach("a SEND found no receive posted");
    return answer(all, pair, request, frame::type::not_ready);
  }
  if (request.what == frame::type::send) {
    return answer(all, pair, request, consume_receive(all, pair, request));
  }
  const bool writing = request.what == frame::type::write;
  const bool reading = request.what == frame::type::read;
  const unsigned right = writing   ? IBV_ACCESS_REMOTE_WRITE
                         : reading ? IBV_ACCESS_REMOTE_READ
                                   : IBV_ACCESS_REMOTE_ATOMIC;
  std::byte* target = all.resolve(request.rkey, request.address, request.length, right);
  if (target == nullptr || (pair.settings.qp_access_flags & right) == 0) {
    all.breach(std::string(writing ? "a WRITE" : "a READ") + " named memory it may not reach");
    answer(all, pair, request, frame::type::refusal);
    if (!is_usb4(*pair.end)) all.fail(pair);  // USB4 goes on to the next request.
  } else if (writing) {
    all.walk_pages(pair, request.rkey, request.address, request.length);
    std::ranges::copy(*request.bytes, target);
    pair.end->link->carried.written += request.length;
    answer(all, pair, request,
           request.immediate ? consume_receive(all, pair, request) : frame::type::ack);
  } else {
    all.walk_pages(pair, request.rkey, request.address, 1);  // It copies the range in one call.
    answer(all, pair, request, frame::type::read_reply,
           std::make_shared<std::vector<std::byte>>(target, target + request.length));
    if (!reading) apply_atomic(request, target);
  }
}

/// Applies requests in PSN order. One from the past is acknowledged and thrown away.
void receive_request_frame(world& all, queue_pair& pair, const frame& request) {
  if (!is_acknowledged(pair)) return execute(all, pair, request);  // UC goes on after a gap.
  if (((request.psn - pair.expected_psn) & psn_mask) > psn_mask / 2) {
    answer(all, pair, request, frame::type::ack);
    return;
  }
  // The driver keeps the frames of a later message, but refuses the next one without its start.
  if (request.headless) {
    if (request.psn == pair.expected_psn) answer(all, pair, request, frame::type::refusal);
    return;
  }
  pair.early.emplace(request.psn, request);
  while (pair.condition != IBV_QPS_ERR) {
    const auto next = pair.early.extract(pair.expected_psn);
    if (!next) break;
    pair.expected_psn = (pair.expected_psn + 1) & psn_mask;
    execute(all, pair, next.mapped());
  }
}

void receive_reply(world& all, queue_pair& pair, const frame& reply) {
  const auto sent = std::ranges::find_if(
      pair.sends, [&](const send_request& each) { return each.request.psn == reply.psn; });
  if (sent == pair.sends.end()) return;
  const bool reading = sent->request.fetches();
  if (reply.what == frame::type::not_ready) {
    all.fail(pair, IBV_WC_RNR_RETRY_EXC_ERR);
  } else if (reply.what == frame::type::refusal && !is_usb4(*pair.end)) {
    const bool sending = sent->request.what == frame::type::send;
    all.fail(pair, sending ? IBV_WC_REM_INV_REQ_ERR : IBV_WC_REM_ACCESS_ERR);
  } else if (reply.what == frame::type::refusal && reading) {
    complete_send(all, pair, *sent, IBV_WC_GENERAL_ERR);  // And the queue pair stays up.
    pair.sends.erase(sent);
  } else if (reply.what == frame::type::refusal) {
    all.fail(pair);
  } else if (reading == (reply.what == frame::type::read_reply)) {
    if (reading) {
      scatter(all, pair, sent->pieces, *reply.bytes);
      pair.end->link->carried.read += reply.bytes->size();
    }
    sent->acknowledged = true;
    all.complete_acknowledged(pair, reading);
  }
}

}  // namespace

clock::duration ack_timeout(const queue_pair& pair) {
  if (pair.settings.timeout == 0) return std::chrono::hours(24);
  return std::chrono::nanoseconds(4096ULL << pair.settings.timeout);
}

std::byte* world::resolve(std::uint32_t key, std::uint64_t address, std::size_t length,
                          unsigned access) {
  const auto found = registrations.find(key);  // As in the driver, whatever the domain.
  if (found == registrations.end()) return nullptr;
  const registration& memory = found->second;
  const bool inside = address >= memory.iova && length <= memory.length &&
                      address - memory.iova <= memory.length - length;
  if (!inside || (memory.access & access) != access) return nullptr;
  return static_cast<std::byte*>(memory.addr) + (address - memory.iova);
}

void world::walk_pages(const queue_pair& pair, std::uint32_t key, std::uint64_t address,
                       std::size_t length) {
  constexpr std::uint64_t page = 4096;
  const auto found = registrations.find(key);
  if (!is_usb4(*pair.end) || found == registrations.end()) return;
  const std::uint64_t start = address - (found->second.iova / page * page);
  for (std::size_t done = 0; done < length; done += frame_payload) {
    host_of(pair.context).calls.page_steps += ((start + done) / page) + 1;
  }
}

void world::transmit(const queue_pair& sender, frame sent) {
  sent.to = sender.end->far;
  sent.source = sender.qp_num;
  sent.destination = sender.settings.dest_qp_num;
  rail& own = sender.end->rails[sender.rail];
  if (!routable(sender, sent) || !own.present) return;
  if (const int lost = frames_lost(*this, sender, sent); lost > 0) {
    const bool took_credits = sent.what <= frame::type::read || sent.bytes;
    if (took_credits && is_usb4(*sender.end)) own.credits -= std::min(lost, own.credits);
    const int frames = frames_in(sent);
    sent.headless = is_usb4(*sender.end) && sent.what == frame::type::send && lost < frames &&
                    std::uniform_int_distribution(1, frames)(random) <= lost;
    if (!sent.headless) return;
  }
  cable& link = *sender.end->link;
  if (link.condition == cable::state::up) {
    in_flight.push_back(std::move(sent));
  } else if (link.condition == cable::state::held) {
    link.held.push_back(std::move(sent));
  }
}

void world::transmit_queued(queue_pair& pair) {
  for (send_request& sent : pair.sends) {
    if (!sent.queued) continue;
    const int needed = std::min(frames_in(sent.request), frames_to_start);
    if (pair.end->rails[pair.rail].credits < needed) return;
    sent.queued = false;
    if (sent.request.what != frame::type::read) {
      // The time of a READ runs from its post, and that of the others from now.
      sent.due = clock::now() + ack_timeout(pair);
      for (const ibv_sge& piece : sent.pieces)
        walk_pages(pair, piece.lkey, piece.addr, piece.length);
    }
    transmit(pair, sent.request);
  }
}

// Requests complete in the order posted, but on USB4 READs have an order of their own.
void world::complete_acknowledged(queue_pair& pair, bool reads) {
  for (auto each = pair.sends.begin(); each != pair.sends.end();) {
    if (is_usb4(*pair.end) && each->request.fetches() != reads) {
      ++each;
      continue;
    }
    if (!each->acknowledged) return;
    const bool healthy = complete_send(*this, pair, *each, IBV_WC_SUCCESS);
    each = pair.sends.erase(each);
    if (!healthy) return fail(pair);
  }
}

void world::release_late(completion_queue& queue) {
  for (auto& held : std::exchange(queue.late, {})) enqueue(*this, queue, std::move(held.first));
}

void world::deliver() {
  for (; !in_flight.empty(); in_flight.pop_front()) {
    const frame& arrived = in_flight.front();
    auto& pairs = hosts[arrived.to->plan.host].queue_pairs;
    const auto found = pairs.find(arrived.destination);
    if (found == pairs.end()) continue;
    // USB4 finds the queue pair by number alone, even one that belongs to another cable.
    queue_pair& pair = found->second;
    const bool reachable = pair.end == arrived.to || arrived.to->link->plan.kind == family::usb4;
    const bool ready = pair.condition == IBV_QPS_RTR || pair.condition == IBV_QPS_RTS;
    if (!reachable || !ready || pair.settings.dest_qp_num != arrived.source) continue;
    if (arrived.what <= frame::type::read) {
      receive_request_frame(*this, pair, arrived);
    } else {
      receive_reply(*this, pair, arrived);
    }
  }
}

void world::retransmit_overdue() {
  const clock::time_point now = clock::now();
  for (auto& [number, each] : hosts) {
    for (auto& [pair_number, pair] : each.queue_pairs) {
      for (send_request& sent : pair.sends) {
        const bool usb4_read = is_usb4(*pair.end) && sent.request.what == frame::type::read;
        if (sent.acknowledged || sent.due > now || (sent.queued && !usb4_read)) continue;
        if (sent.retries_left-- == 0) {
          fail(pair, usb4_read ? IBV_WC_WR_FLUSH_ERR : IBV_WC_RETRY_EXC_ERR);
          break;
        }
        sent.queued = true;
      }
      transmit_queued(pair);
    }
  }
  deliver();
}

void world::fail(queue_pair& pair, ibv_wc_status first) {
  pair.condition = IBV_QPS_ERR;
  for (const send_request& sent : std::exchange(pair.sends, {})) {
    complete_send(*this, pair, sent, std::exchange(first, IBV_WC_WR_FLUSH_ERR));
  }
  for (const receive_request& posted : std::exchange(pair.receives, {})) {
    completion done;
    done.entry.wr_id = posted.id;
    done.entry.status = IBV_WC_WR_FLUSH_ERR;
    complete(*this, pair, pair.recv_cq, done);
  }
}

}  // namespace model
