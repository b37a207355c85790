// Devices, their attributes, protection domains and registered memory.

#include <endian.h>
#include <fcntl.h>

#include <algorithm>

#include "setup.hpp"

namespace model {
namespace {

constexpr int gid_table_length = 8;

std::size_t whole_pages(const void* address, std::size_t length) {
  constexpr std::uintptr_t page = 4096;
  const auto first = reinterpret_cast<std::uintptr_t>(address);
  return ((first + length + page - 1) / page - first / page) * page;
}

ibv_mr* add_registration(world& all, ibv_pd* pd, void* address, std::size_t length,
                         std::uint64_t iova, unsigned access, std::size_t pinned) {
  if (length == 0) return refuse(all.breach("an empty range was registered", EINVAL));
  if ((access & IBV_ACCESS_REMOTE_WRITE) != 0 && (access & IBV_ACCESS_LOCAL_WRITE) == 0) {
    return refuse(all.breach("REMOTE_WRITE was asked for without LOCAL_WRITE", EINVAL));
  }
  if ((access & IBV_ACCESS_ON_DEMAND) != 0) return refuse(EOPNOTSUPP);
  host& owner = all.host_of(pd->context);
  if (owner.pinned + pinned > all.memlock) return refuse(ENOMEM);
  owner.pinned += pinned;
  owner.peak_pinned = std::max(owner.peak_pinned, owner.pinned);
  ++owner.calls.registrations;
  owner.calls.peak_registrations = std::max(owner.calls.peak_registrations, ++owner.registrations);
  ++static_cast<domain*>(pd)->children;
  const std::uint32_t key = all.next_key++;
  registration& added = all.registrations[key];
  static_cast<ibv_mr&>(added) = {pd->context, pd, address, length, key, key, key};
  added.iova = iova;
  added.access = access;
  added.pinned = pinned;
  return &added;
}

bool uses(const queue_pair& pair, std::uint32_t key) {
  const auto names_key = [&](const auto& posted) {
    return std::ranges::count(posted.pieces, key, &ibv_sge::lkey) != 0;
  };
  return std::ranges::any_of(pair.receives, names_key) ||
         std::ranges::any_of(pair.sends, names_key);
}

}  // namespace

ibv_device** get_device_list(world& all, int* count) {
  auto** list = new ibv_device* [all.devices.size() + 1] {};
  int listed = 0;
  for (device& each : all.devices) {
    if (is_listed(each)) list[listed++] = &each;
  }
  if (count != nullptr) *count = listed;
  return list;
}

void free_device_list(world& /*all*/, ibv_device** list) { delete[] list; }

ibv_context* open_device(world& all, ibv_device* listed) {
  const auto& chosen = *static_cast<device*>(listed);
  if (!is_listed(chosen)) return refuse(ENODEV);
  if (strikes(all, *chosen.end, "ibv_open_device")) return refuse(EIO);
  context& opened = all.contexts.emplace_back();
  opened.device = listed;
  opened.end = chosen.end;
  opened.rail = chosen.rail;
  opened.cmd_fd = -1;
  opened.async_fd = -1;  // The driver raises no asynchronous events.
  opened.num_comp_vectors = 1;
  opened.ops.post_send = post_send;
  opened.ops.post_recv = post_recv;
  opened.ops.poll_cq = poll_cq;
  opened.ops.req_notify_cq = req_notify_cq;
  return &opened;
}

int close_device(world& all, ibv_context* opened) {
  if (own(opened).children != 0) {
    return all.breach("a device was closed before the objects made on it", EBUSY);
  }
  erase_object(all.contexts, opened);
  return 0;
}

int query_device(world& all, ibv_context* opened, ibv_device_attr* attributes) {
  if (strikes(all, *own(opened).end, "ibv_query_device")) return EIO;
  const cable_plan& plan = own(opened).end->link->plan;
  *attributes = {};
  // A USB4 GUID says nothing of the host: the first cable's is the same everywhere.
  const std::uint64_t base = plan.kind == family::usb4 ? 0x0200544256524253U : 0x0002c90300000000U;
  attributes->node_guid = htobe64(base + (own(opened).end->peer_id << 24U) + own(opened).rail);
  attributes->vendor_id = plan.kind == family::usb4 ? 0x1d6b : 0x02c9;
  attributes->vendor_part_id = plan.kind == family::usb4 ? 0x5442 : 0x1003;
  attributes->max_mr_size = UINT64_MAX;
  attributes->max_qp = plan.apple_mode ? 1 : 256;
  attributes->max_qp_wr = max_queue_depth;
  attributes->max_sge = 4;
  attributes->max_sge_rd = plan.kind == family::usb4 ? 4 : 3;
  attributes->atomic_cap = has_atomics(*own(opened).end) ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE;
  attributes->max_cq = 256;
  attributes->max_cqe = max_completions;
  attributes->max_mr = 1024;
  attributes->max_pd = 256;
  // A device without READ does not own up to it here: only trying tells.
  attributes->max_qp_rd_atom = plan.apple_mode ? 0 : 128;
  attributes->max_qp_init_rd_atom = attributes->max_qp_rd_atom;
  attributes->phys_port_cnt = 1;
  return 0;
}

int query_port(world& all, ibv_context* opened, std::uint8_t number,
               _compat_ibv_port_attr* result) {
  const port& end = *own(opened).end;
  if (number != 1) return EINVAL;
  if (strikes(all, end, "ibv_query_port")) return EIO;
  auto& attributes = *reinterpret_cast<ibv_port_attr*>(result);
  const bool active = is_up(end) && end.rails[own(opened).rail].present;
  attributes.state = active ? IBV_PORT_ACTIVE : IBV_PORT_DOWN;
  attributes.flags = end.plan.virtual_function ? IBV_QPF_GRH_REQUIRED : 0;
  attributes.max_mtu = IBV_MTU_4096;
  attributes.active_mtu = end.plan.mtu;
  attributes.gid_tbl_len = gid_table_length;
  attributes.max_msg_sz = max_message;
  attributes.lid = end.lid;
  attributes.link_layer = end.link->plan.kind == family::infiniband ? IBV_LINK_LAYER_INFINIBAND
                                                                    : IBV_LINK_LAYER_ETHERNET;
  return 0;
}

ssize_t query_gid_table(world& all, ibv_context* opened, ibv_gid_entry* entries, std::size_t room,
                        std::uint32_t /*flags*/, std::size_t /*entry_size*/) {
  if (strikes(all, *own(opened).end, "ibv_query_gid_table")) return -EIO;
  const std::vector<gid_row>& rows = own(opened).end->plan.gids.value();
  std::size_t count = 0;
  for (std::uint32_t index = 0; index < rows.size(); ++index) {
    if (rows[index].address.empty()) continue;
    if (count == room) return -EINVAL;
    entries[count++] = {parse_gid(rows[index].address), index, 1, rows[index].type, 0};
  }
  return static_cast<ssize_t>(count);
}

ibv_pd* alloc_pd(world& all, ibv_context* opened) {
  if (strikes(all, *own(opened).end, "ibv_alloc_pd")) return refuse(EIO);
  ++own(opened).children;
  domain& added = all.domains.emplace_back();
  added.context = opened;
  return &added;
}

int dealloc_pd(world& all, ibv_pd* pd) {
  if (static_cast<domain*>(pd)->children != 0) {
    return all.breach("a protection domain was freed while in use", EBUSY);
  }
  --own(pd->context).children;
  erase_object(all.domains, pd);
  return 0;
}

ibv_mr* reg_mr(world& all, ibv_pd* pd, void* address, std::size_t length, std::uint64_t iova,
               unsigned access) {
  if (strikes(all, *own(pd->context).end, "ibv_reg_mr")) return refuse(EIO);
  const auto may_return = [&] { return !all.registrations_stalled || length <= (1U << 20U); };
  if (!all.unstalled.wait_for(all.mutex, std::chrono::seconds(20), may_return)) {
    all.breach("a stalled registration held up the thread that was to release it");
  }
  return add_registration(all, pd, address, length, iova, access, whole_pages(address, length));
}

ibv_mr* reg_dmabuf_mr(world& all, ibv_pd* pd, std::uint64_t /*offset*/, std::size_t length,
                      std::uint64_t iova, int descriptor, int access) {
  if (!own(pd->context).end->link->plan.dma_buf) return refuse(EOPNOTSUPP);
  if (fcntl(descriptor, F_GETFD) < 0) {
    return refuse(all.breach("a closed dma-buf was registered", EBADF));
  }
  // The model reaches the buffer through the program's mapping, which it takes `iova` to be.
  void* mapping = reinterpret_cast<void*>(iova);  // NOLINT(performance-no-int-to-ptr)
  ++all.host_of(pd->context).calls.dma_buf_registrations;
  return add_registration(all, pd, mapping, length, iova, static_cast<unsigned>(access), 0);
}

int dereg_mr(world& all, ibv_mr* memory) {
  const std::uint32_t key = memory->lkey;
  host& owner = all.host_of(memory->context);
  for (const auto& [number, pair] : owner.queue_pairs) {
    if (uses(pair, key)) all.breach("memory was deregistered under a posted request");
  }
  --owner.registrations;
  owner.pinned -= static_cast<registration*>(memory)->pinned;
  --static_cast<domain*>(memory->pd)->children;
  all.registrations.erase(key);
  return 0;
}

}  // namespace model
