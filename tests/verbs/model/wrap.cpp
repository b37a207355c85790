// Sends each libibverbs call to the model while a fabric lives, and otherwise to the real library.
// meson.build names the same calls to the linker.

#include <sys/resource.h>

#include "setup.hpp"

// NOLINTBEGIN(bugprone-macro-parentheses,readability-identifier-naming)
#define UNPACK(...) __VA_ARGS__
#define WRAP(result, call, modelled, parameters, arguments)     \
  extern "C" result __real_##call parameters;                   \
  extern "C" result __wrap_##call parameters {                  \
    model::world* all = model::active();                        \
    if (all == nullptr) {                                       \
      return __real_##call arguments;                           \
    }                                                           \
    const std::scoped_lock lock(all->mutex);                    \
    all->setup_calls[std::this_thread::get_id()].insert(#call); \
    return model::modelled(*all, UNPACK arguments);             \
  }

// clang-format off
WRAP(ibv_device**, ibv_get_device_list, get_device_list, (int* a), (a))
WRAP(void, ibv_free_device_list, free_device_list, (ibv_device** a), (a))
WRAP(ibv_context*, ibv_open_device, open_device, (ibv_device* a), (a))
WRAP(int, ibv_close_device, close_device, (ibv_context* a), (a))
WRAP(int, ibv_query_device, query_device, (ibv_context* a, ibv_device_attr* b), (a, b))
WRAP(int, ibv_query_port, query_port,
     (ibv_context* a, uint8_t b, _compat_ibv_port_attr* c), (a, b, c))
WRAP(ssize_t, _ibv_query_gid_table, query_gid_table,
     (ibv_context* a, ibv_gid_entry* b, size_t c, uint32_t d, size_t e), (a, b, c, d, e))
WRAP(ibv_pd*, ibv_alloc_pd, alloc_pd, (ibv_context* a), (a))
WRAP(int, ibv_dealloc_pd, dealloc_pd, (ibv_pd* a), (a))
WRAP(ibv_mr*, ibv_reg_mr_iova2, reg_mr,
     (ibv_pd* a, void* b, size_t c, uint64_t d, unsigned e), (a, b, c, d, e))
WRAP(ibv_mr*, ibv_reg_dmabuf_mr, reg_dmabuf_mr,
     (ibv_pd* a, uint64_t b, size_t c, uint64_t d, int e, int f), (a, b, c, d, e, f))
WRAP(int, ibv_dereg_mr, dereg_mr, (ibv_mr* a), (a))
WRAP(ibv_comp_channel*, ibv_create_comp_channel, create_comp_channel, (ibv_context* a), (a))
WRAP(int, ibv_destroy_comp_channel, destroy_comp_channel, (ibv_comp_channel* a), (a))
WRAP(ibv_cq*, ibv_create_cq, create_cq,
     (ibv_context* a, int b, void* c, ibv_comp_channel* d, int e), (a, b, c, d, e))
WRAP(int, ibv_destroy_cq, destroy_cq, (ibv_cq* a), (a))
WRAP(int, ibv_get_cq_event, get_cq_event, (ibv_comp_channel* a, ibv_cq** b, void** c), (a, b, c))
WRAP(void, ibv_ack_cq_events, ack_cq_events, (ibv_cq* a, unsigned b), (a, b))
WRAP(ibv_qp*, ibv_create_qp, create_qp, (ibv_pd* a, ibv_qp_init_attr* b), (a, b))
WRAP(int, ibv_modify_qp, modify_qp, (ibv_qp* a, ibv_qp_attr* b, int c), (a, b, c))
WRAP(int, ibv_query_qp, query_qp,
     (ibv_qp* a, ibv_qp_attr* b, int c, ibv_qp_init_attr* d), (a, b, c, d))
WRAP(int, ibv_destroy_qp, destroy_qp, (ibv_qp* a), (a))
// clang-format on

// The memlock limit is the model's too, so that no test depends on that of the machine.
extern "C" int __real_getrlimit64(int resource, rlimit64* limit);
extern "C" int __wrap_getrlimit64(int resource, rlimit64* limit) {
  model::world* all = model::active();
  if (all == nullptr || resource != RLIMIT_MEMLOCK) return __real_getrlimit64(resource, limit);
  const std::scoped_lock lock(all->mutex);
  limit->rlim_cur = limit->rlim_max = all->memlock == SIZE_MAX ? RLIM64_INFINITY : all->memlock;
  return 0;
}
// NOLINTEND(bugprone-macro-parentheses,readability-identifier-naming)
