#pragma once

// Versions 8 and 11 of the interface between NCCL or RCCL and a network plugin. No package ships
// its headers, so the layouts are declared here and held to the host's offsets.

#include <array>
#include <cstddef>
#include <cstdint>

namespace nccl {

/// `ncclResult_t`.
enum class status : int {
  success = 0,
  system_error = 2,
  internal_error = 3,
  invalid_argument = 4,
  invalid_usage = 5,
  remote_error = 6,
};

inline constexpr std::size_t handle_size = 128;
inline constexpr std::size_t max_requests = 32;
inline constexpr std::size_t max_group = 8;  // The buffers of one receive.
inline constexpr std::size_t max_message = std::size_t{1} << 30;
inline constexpr int host_memory = 1;

using logger = void (*)(int level, unsigned long flags, const char* file, int line,
                        const char* format, ...);
inline constexpr int log_warn = 2;
inline constexpr int log_info = 3;
inline constexpr unsigned long log_init_and_net = 0x11;
inline constexpr unsigned long log_all = ~0UL;

struct properties_v8 {
  const char* name;
  const char* pci_path;
  std::uint64_t guid;
  int pointer_support;
  int registration_is_global;
  int speed;  // In Mb/s.
  int port;
  float latency;
  int max_comms;
  int max_recvs;
  int device_type;
  int device_version;
};

struct properties_v11 {
  const char* name;
  const char* pci_path;
  std::uint64_t guid;
  int pointer_support;
  int registration_is_global;
  int force_flush;
  int speed;
  int port;
  float latency;
  int max_comms;
  int max_recvs;
  int device_type;
  int device_version;
  int merged_count;
  std::array<int, 4> merged_devices;
  std::size_t max_p2p_bytes;
  std::size_t max_collective_bytes;
  int max_multi_request;
};

struct plugin_v8 {
  const char* name;
  status (*init)(logger log);
  status (*devices)(int* count);
  status (*get_properties)(int device, properties_v8* properties);
  status (*listen)(int device, void* handle, void** listen_comm);
  status (*connect)(int device, void* handle, void** send_comm, void** device_handle);
  status (*accept)(void* listen_comm, void** recv_comm, void** device_handle);
  status (*reg_mr)(void* comm, void* data, std::size_t size, int type, void** memory);
  void (*reg_mr_dma_buf)();
  status (*dereg_mr)(void* comm, void* memory);
  status (*isend)(void* comm, void* data, int size, int tag, void* memory, void** request);
  status (*irecv)(void* comm, int count, void** data, int* sizes, int* tags, void** memories,
                  void** request);
  status (*iflush)(void* comm, int count, void** data, int* sizes, void** memories, void** request);
  status (*test)(void* request, int* done, int* sizes);
  status (*close_send)(void* comm);
  status (*close_recv)(void* comm);
  status (*close_listen)(void* comm);
  void (*get_device_mr)();
  void (*irecv_consumed)();
};

struct plugin_v11 {
  const char* name;
  status (*init)(void** context, std::uint64_t comm_id, void* config, logger log,
                 void (*profiler)());
  status (*devices)(int* count);
  status (*get_properties)(int device, properties_v11* properties);
  status (*listen)(void* context, int device, void* handle, void** listen_comm);
  status (*connect)(void* context, int device, void* handle, void** send_comm,
                    void** device_handle);
  status (*accept)(void* listen_comm, void** recv_comm, void** device_handle);
  status (*reg_mr)(void* comm, void* data, std::size_t size, int type, void** memory);
  void (*reg_mr_dma_buf)();
  status (*dereg_mr)(void* comm, void* memory);
  status (*isend)(void* comm, void* data, std::size_t size, int tag, void* memory, void* profile,
                  void** request);
  status (*irecv)(void* comm, int count, void** data, std::size_t* sizes, int* tags,
                  void** memories, void** profiles, void** request);
  status (*iflush)(void* comm, int count, void** data, int* sizes, void** memories, void** request);
  status (*test)(void* request, int* done, int* sizes);
  status (*close_send)(void* comm);
  status (*close_recv)(void* comm);
  status (*close_listen)(void* comm);
  void (*get_device_mr)();
  void (*irecv_consumed)();
  void (*make_virtual_device)();
  status (*finalize)(void* context);
  void (*set_attributes)();
};

#define NCCL_OFFSETS(type, member, v8, v11)           \
  static_assert(offsetof(type##_v8, member) == (v8)); \
  static_assert(offsetof(type##_v11, member) == (v11))

NCCL_OFFSETS(properties, name, 0, 0);
NCCL_OFFSETS(properties, pci_path, 8, 8);
NCCL_OFFSETS(properties, guid, 16, 16);
NCCL_OFFSETS(properties, pointer_support, 24, 24);
NCCL_OFFSETS(properties, registration_is_global, 28, 28);
static_assert(offsetof(properties_v11, force_flush) == 32);
NCCL_OFFSETS(properties, speed, 32, 36);
NCCL_OFFSETS(properties, port, 36, 40);
NCCL_OFFSETS(properties, latency, 40, 44);
NCCL_OFFSETS(properties, max_comms, 44, 48);
NCCL_OFFSETS(properties, max_recvs, 48, 52);
NCCL_OFFSETS(properties, device_type, 52, 56);
NCCL_OFFSETS(properties, device_version, 56, 60);
static_assert(offsetof(properties_v11, merged_count) == 64);
static_assert(offsetof(properties_v11, merged_devices) == 68);
static_assert(offsetof(properties_v11, max_p2p_bytes) == 88);
static_assert(offsetof(properties_v11, max_collective_bytes) == 96);
static_assert(offsetof(properties_v11, max_multi_request) == 104);
static_assert(sizeof(properties_v8) == 64 && sizeof(properties_v11) == 112);

NCCL_OFFSETS(plugin, name, 0, 0);
NCCL_OFFSETS(plugin, init, 8, 8);
NCCL_OFFSETS(plugin, devices, 16, 16);
NCCL_OFFSETS(plugin, get_properties, 24, 24);
NCCL_OFFSETS(plugin, listen, 32, 32);
NCCL_OFFSETS(plugin, connect, 40, 40);
NCCL_OFFSETS(plugin, accept, 48, 48);
NCCL_OFFSETS(plugin, reg_mr, 56, 56);
NCCL_OFFSETS(plugin, reg_mr_dma_buf, 64, 64);
NCCL_OFFSETS(plugin, dereg_mr, 72, 72);
NCCL_OFFSETS(plugin, isend, 80, 80);
NCCL_OFFSETS(plugin, irecv, 88, 88);
NCCL_OFFSETS(plugin, iflush, 96, 96);
NCCL_OFFSETS(plugin, test, 104, 104);
NCCL_OFFSETS(plugin, close_send, 112, 112);
NCCL_OFFSETS(plugin, close_recv, 120, 120);
NCCL_OFFSETS(plugin, close_listen, 128, 128);
NCCL_OFFSETS(plugin, get_device_mr, 136, 136);
NCCL_OFFSETS(plugin, irecv_consumed, 144, 144);
static_assert(offsetof(plugin_v11, make_virtual_device) == 152);
static_assert(offsetof(plugin_v11, finalize) == 160);
static_assert(offsetof(plugin_v11, set_attributes) == 168);
static_assert(sizeof(plugin_v8) == 152 && sizeof(plugin_v11) == 176);

#undef NCCL_OFFSETS

}  // namespace nccl
