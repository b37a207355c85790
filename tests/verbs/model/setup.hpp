#pragma once

// The model's side of each set-up call. `wrap.cpp` holds the mutex around them.

#include "world.hpp"

namespace model {

ibv_device** get_device_list(world& all, int* count);
void free_device_list(world& all, ibv_device** list);
ibv_context* open_device(world& all, ibv_device* listed);
int close_device(world& all, ibv_context* opened);
int query_device(world& all, ibv_context* opened, ibv_device_attr* attributes);
int query_port(world& all, ibv_context* opened, std::uint8_t number, _compat_ibv_port_attr* result);
ssize_t query_gid_table(world& all, ibv_context* opened, ibv_gid_entry* entries, std::size_t room,
                        std::uint32_t flags, std::size_t entry_size);
ibv_pd* alloc_pd(world& all, ibv_context* opened);
int dealloc_pd(world& all, ibv_pd* pd);
ibv_mr* reg_mr(world& all, ibv_pd* pd, void* address, std::size_t length, std::uint64_t iova,
               unsigned access);
ibv_mr* reg_dmabuf_mr(world& all, ibv_pd* pd, std::uint64_t offset, std::size_t length,
                      std::uint64_t iova, int descriptor, int access);
int dereg_mr(world& all, ibv_mr* memory);

ibv_comp_channel* create_comp_channel(world& all, ibv_context* opened);
int destroy_comp_channel(world& all, ibv_comp_channel* channel);
ibv_cq* create_cq(world& all, ibv_context* opened, int size, void* user, ibv_comp_channel* channel,
                  int vector);
int destroy_cq(world& all, ibv_cq* queue);
int get_cq_event(world& all, ibv_comp_channel* channel, ibv_cq** queue, void** user);
void ack_cq_events(world& all, ibv_cq* queue, unsigned count);
ibv_qp* create_qp(world& all, ibv_pd* pd, ibv_qp_init_attr* wanted);
int modify_qp(world& all, ibv_qp* pair, ibv_qp_attr* settings, int mask);
int query_qp(world& all, ibv_qp* pair, ibv_qp_attr* settings, int mask, ibv_qp_init_attr* made);
int destroy_qp(world& all, ibv_qp* pair);

/// Counts a set-up call on `end`, and says whether it is the one chosen to fail.
inline bool strikes(world& all, const port& end, const char* call) {
  if (!count_down(all.hosts[end.plan.host].setup_calls_until_failure)) return false;
  all.struck = call;
  return true;
}

inline context& own(ibv_context* opened) { return *static_cast<context*>(opened); }

/// How a call that returns a pointer fails.
inline std::nullptr_t refuse(int code) {
  errno = code;
  return nullptr;
}

template <class Object>
void erase_object(std::list<Object>& objects, const void* address) {
  objects.remove_if([&](const Object& each) { return &each == address; });
}

}  // namespace model
