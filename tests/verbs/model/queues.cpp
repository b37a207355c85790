// Completion channels, completion queues and the life of a queue pair.

#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>

#include "setup.hpp"

namespace model {
namespace {

/// The attributes that each step up takes. The kernel accepts no fewer, and we need no more.
int mask_for(ibv_qp_type type, ibv_qp_state from, ibv_qp_state to) {
  const auto if_reliable = [&](int mask) { return type == IBV_QPT_RC ? mask : 0; };
  if (from == IBV_QPS_RESET && to == IBV_QPS_INIT) {
    return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
  }
  if (from == IBV_QPS_INIT && to == IBV_QPS_RTR) {
    return IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
           if_reliable(IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  }
  if (from == IBV_QPS_RTR && to == IBV_QPS_RTS) {
    return IBV_QP_STATE | IBV_QP_SQ_PSN |
           if_reliable(IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                       IBV_QP_MAX_QP_RD_ATOMIC);
  }
  return 0;
}

int check_route(world& all, const port& end, const ibv_qp_attr& settings) {
  if (end.link->plan.kind != family::usb4 && settings.path_mtu > end.plan.mtu) {
    return all.breach("the path MTU is above the port's", EINVAL);
  }
  const ibv_ah_attr& route = settings.ah_attr;
  all.hosts[end.plan.host].last_route = route;
  if (end.link->plan.kind == family::infiniband) {
    return end.plan.virtual_function && route.is_global == 0 ? EINVAL : 0;
  }
  if (route.is_global == 0) return all.breach("RoCE needs a global route", EINVAL);
  const std::vector<gid_row>& rows = end.plan.gids.value();
  if (route.grh.sgid_index >= rows.size() || rows[route.grh.sgid_index].address.empty()) {
    return ENODATA;
  }
  // The kernel resolves the peer's GID through the netdev, even for a driver that ignores it.
  // The netdevs of two USB4 hosts need not be joined at all, so only one's own GID is sure to.
  const auto is_destination = [&](const gid_row& row) {
    return !row.address.empty() &&
           std::ranges::equal(parse_gid(row.address).raw, route.grh.dgid.raw);
  };
  const bool usb4 = end.link->plan.kind == family::usb4;
  const bool resolves = std::ranges::any_of(rows, is_destination) ||
                        (!usb4 && std::ranges::any_of(end.far->plan.gids.value(), is_destination));
  return resolves ? 0 : ENETUNREACH;
}

int step_up(world& all, queue_pair& pair, const ibv_qp_attr& wanted) {
  ibv_qp_attr& settings = pair.settings;
  if (wanted.qp_state == IBV_QPS_INIT) {
    settings.qp_access_flags = wanted.qp_access_flags;
  } else if (wanted.qp_state == IBV_QPS_RTR) {
    if (const int refusal = check_route(all, *pair.end, wanted)) return refusal;
    settings.ah_attr = wanted.ah_attr;
    settings.path_mtu = wanted.path_mtu;
    settings.dest_qp_num = wanted.dest_qp_num;
    settings.max_dest_rd_atomic = wanted.max_dest_rd_atomic;
    settings.min_rnr_timer = wanted.min_rnr_timer;
    pair.expected_psn = wanted.rq_psn & psn_mask;
  } else {
    const bool reliable = pair.qp_type == IBV_QPT_RC;
    if (reliable && wanted.timeout == 0 && is_usb4(*pair.end)) {
      return all.breach("timeout 0 means one jiffy here, not for ever", EINVAL);
    }
    settings.timeout = reliable ? wanted.timeout : 20;  // The USB4 driver gives UC about 5 s.
    settings.retry_cnt = reliable ? wanted.retry_cnt : 0;
    settings.rnr_retry = wanted.rnr_retry;
    settings.max_rd_atomic = wanted.max_rd_atomic;
    pair.next_psn = wanted.sq_psn & psn_mask;
  }
  pair.state = pair.condition = wanted.qp_state;
  return 0;
}

}  // namespace

ibv_comp_channel* create_comp_channel(world& all, ibv_context* opened) {
  if (strikes(all, *own(opened).end, "ibv_create_comp_channel")) return refuse(EIO);
  const int descriptor = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
  if (descriptor < 0) return nullptr;
  ++own(opened).children;
  event_channel& added = all.channels.emplace_back();
  added.context = opened;
  added.fd = descriptor;
  return &added;
}

int destroy_comp_channel(world& all, ibv_comp_channel* channel) {
  if (channel->refcnt != 0) {
    return all.breach("a completion channel was destroyed before its queue", EBUSY);
  }
  close(channel->fd);
  --own(channel->context).children;
  erase_object(all.channels, channel);
  return 0;
}

ibv_cq* create_cq(world& all, ibv_context* opened, int size, void* user, ibv_comp_channel* channel,
                  int /*vector*/) {
  if (size < 1 || size > max_completions) {
    return refuse(all.breach("a completion queue's size is out of range", EINVAL));
  }
  if (strikes(all, *own(opened).end, "ibv_create_cq")) return refuse(EIO);
  ++own(opened).children;
  completion_queue& added = all.completion_queues.emplace_back();
  added.context = opened;
  added.channel = channel;
  added.cq_context = user;
  added.cqe = size;  // Exactly: other devices round up.
  if (channel != nullptr) ++channel->refcnt;
  return &added;
}

int destroy_cq(world& all, ibv_cq* queue) {
  for (const auto& [number, pair] : all.host_of(queue->context).queue_pairs) {
    if (pair.send_cq == queue || pair.recv_cq == queue) {
      return all.breach("a completion queue was destroyed before its queue pair", EBUSY);
    }
  }
  auto* ending = static_cast<completion_queue*>(queue);
  if (ending->unacknowledged_events != 0) {
    all.breach("destroying a completion queue would wait for ever for an acknowledgement");
  }
  if (queue->channel != nullptr) {
    --queue->channel->refcnt;
    std::erase(static_cast<event_channel*>(queue->channel)->events, ending);
  }
  --own(queue->context).children;
  erase_object(all.completion_queues, queue);
  return 0;
}

int get_cq_event(world& all, ibv_comp_channel* channel, ibv_cq** queue, void** user) {
  auto& events = static_cast<event_channel*>(channel)->events;
  ++all.host_of(channel->context).calls.get_event;
  if (events.empty()) {
    if ((fcntl(channel->fd, F_GETFL) & O_NONBLOCK) == 0) all.breach("ibv_get_cq_event would block");
    errno = EAGAIN;
    return -1;
  }
  eventfd_t one = 0;
  eventfd_read(channel->fd, &one);
  ++events.front()->unacknowledged_events;
  *queue = events.front();
  *user = events.front()->cq_context;
  events.pop_front();
  return 0;
}

void ack_cq_events(world& /*all*/, ibv_cq* queue, unsigned count) {
  static_cast<completion_queue*>(queue)->unacknowledged_events -= count;
}

ibv_qp* create_qp(world& all, ibv_pd* pd, ibv_qp_init_attr* wanted) {
  port& end = *own(pd->context).end;
  if ((wanted->qp_type != IBV_QPT_RC && wanted->qp_type != IBV_QPT_UC) || wanted->srq != nullptr) {
    return refuse(all.breach("only RC or UC without a shared receive queue is safe", EOPNOTSUPP));
  }
  const ibv_qp_cap& size = wanted->cap;
  if (std::max(size.max_send_wr, size.max_recv_wr) > max_queue_depth ||
      std::max(size.max_send_sge, size.max_recv_sge) > 4) {
    return refuse(all.breach("a queue pair is larger than the device allows", EINVAL));
  }
  if (end.link->plan.apple_mode) return refuse(EOPNOTSUPP);
  // The device that was opened chooses the cable. The rail is that cable's least used.
  const auto least_used = std::ranges::min_element(
      end.rails, {}, [](const rail& each) { return std::pair(!each.present, each.queue_pairs); });
  if (is_usb4(end) && !(is_up(end) && least_used->present)) return refuse(ENOTCONN);
  if (strikes(all, end, "ibv_create_qp")) return refuse(EIO);
  if (is_usb4(end)) wanted->cap.max_inline_data = 0;
  if (size.max_inline_data > end.link->plan.max_inline) return refuse(EINVAL);
  host& owner = all.host_of(pd->context);
  ++owner.calls.queue_pairs;
  ++static_cast<domain*>(pd)->children;
  const std::uint32_t number = owner.next_queue_pair++;
  queue_pair& added = owner.queue_pairs[number];
  added.context = pd->context;
  added.pd = pd;
  added.send_cq = wanted->send_cq;
  added.recv_cq = wanted->recv_cq;
  added.qp_num = number;
  added.qp_type = wanted->qp_type;
  added.end = &end;
  added.capacity = size;
  added.rail = least_used - end.rails.begin();
  ++least_used->queue_pairs;
  return &added;
}

int modify_qp(world& all, ibv_qp* pair, ibv_qp_attr* settings, int mask) {
  auto& changed = *static_cast<queue_pair*>(pair);
  if (settings->qp_state == IBV_QPS_ERR && mask == IBV_QP_STATE) {
    changed.state = IBV_QPS_ERR;
    all.fail(changed);
    return 0;
  }
  if (mask != mask_for(changed.qp_type, changed.condition, settings->qp_state)) {
    return all.breach("a queue pair was given a wrong state or attribute mask", EINVAL);
  }
  if (strikes(all, *changed.end, "ibv_modify_qp")) return EIO;
  return step_up(all, changed, *settings);
}

int query_qp(world& /*all*/, ibv_qp* pair, ibv_qp_attr* settings, int /*mask*/,
             ibv_qp_init_attr* made) {
  const auto& asked = *static_cast<queue_pair*>(pair);
  *settings = asked.settings;
  settings->qp_state = asked.condition;
  *made = {};
  made->cap = settings->cap = asked.capacity;
  made->qp_type = asked.qp_type;
  return 0;
}

int destroy_qp(world& all, ibv_qp* pair) {
  auto& ending = *static_cast<queue_pair*>(pair);
  if (!ending.sends.empty() || !ending.receives.empty()) {
    all.breach("a queue pair was destroyed with requests posted: move it to ERR first");
  }
  for (ibv_cq* queue : {pair->send_cq, pair->recv_cq}) {
    auto& completions = *static_cast<completion_queue*>(queue);
    all.release_late(completions);
    const std::size_t left = std::erase_if(completions.entries, [&](const completion& done) {
      return done.entry.qp_num == pair->qp_num;
    });
    if (left != 0 && !completions.overflowed) {
      all.breach("a queue pair was destroyed before its completions were drained");
    }
  }
  --ending.end->rails[ending.rail].queue_pairs;
  --static_cast<domain*>(pair->pd)->children;
  const std::uint32_t number = pair->qp_num;
  all.host_of(pair->context).queue_pairs.erase(number);
  return 0;
}

}  // namespace model
