// The two function tables that NCCL and RCCL look up, whose entries turn exceptions into statuses.
#include <array>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>

#include "abi.hpp"
#include "plugin_state.hpp"

namespace nccl {
namespace {

constexpr const char* plugin_name = "usbrdma";

std::atomic<plugin_state*> only_plugin = nullptr;

void require(bool holds, const char* message) {
  if (!holds) throw fault(status::invalid_argument, message);
}

plugin_state& the_plugin() {
  if (plugin_state* found = only_plugin) return *found;
  throw fault(status::invalid_usage, "the plugin was used before init");
}

void check_device(int device) { require(device == 0, "the only device is number 0"); }

template <class Body>
status guarded(Body body) noexcept {
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return status::success;
    } else {
      return body();
    }
  } catch (const std::exception& failure) {
    warn(failure.what());
    return status_of(failure);
  }
}

status init(logger log) {
  static std::mutex mutex;
  return guarded([&] {
    const std::lock_guard lock(mutex);
    host_logger = log;
    if (only_plugin != nullptr && the_plugin().is_usable()) return;
    only_plugin = new plugin_state;
    if (std::atexit([] { guarded([] { the_plugin().flush_at_exit(); }); }) != 0)
      throw std::bad_alloc();
  });
}

status devices(int* count) {
  *count = 1;
  return status::success;
}

template <class Properties>
status get_properties(int device, Properties* properties) {
  return guarded([&] {
    check_device(device);
    *properties = {};
    properties->name = plugin_name;
    properties->pointer_support = host_memory;
    properties->speed = the_plugin().links().speed();
    properties->latency = the_plugin().links().latency();
    properties->port = 1;
    properties->max_comms = 1 << 16;
    properties->max_recvs = max_group;
    if constexpr (std::is_same_v<Properties, properties_v11>) {
      properties->merged_count = 1;
      properties->max_p2p_bytes = max_message;
      properties->max_collective_bytes = max_message;
      properties->max_multi_request = 1;
    }
  });
}

status listen(int device, void* handle_bytes, void** comm) {
  return guarded([&] {
    check_device(device);
    *comm = the_plugin().listen(handle_bytes);
  });
}

status connect(int device, void* handle_bytes, void** comm, void** /*device_handle*/) {
  *comm = nullptr;
  return guarded([&] {
    check_device(device);
    return the_plugin().connect(handle::read(handle_bytes), *comm);
  });
}

status accept(void* listening, void** comm, void** /*device_handle*/) {
  *comm = nullptr;
  return guarded([&] { *comm = the_plugin().accept(*static_cast<listener*>(listening)); });
}

status reg_mr(void* /*comm*/, void* data, std::size_t size, int type, void** memory) {
  return guarded([&] {
    require(type == host_memory, "regMr: the plugin takes host memory only");
    *memory = the_plugin().register_memory({static_cast<std::byte*>(data), size});
  });
}

status dereg_mr(void* comm, void* memory) {
  return guarded([&] {
    if (memory == nullptr) return;
    the_plugin().deregister_memory(
        *static_cast<connection*>(comm),
        std::unique_ptr<registration>(static_cast<registration*>(memory)));
  });
}

/// A receive's size is only a capacity. Capping it keeps every length within `test`'s `int`.
template <class Size>
part part_of(void* data, Size size, int tag, const void* memory) {
  require(std::cmp_greater_equal(size, 0), "a size is negative");
  require(std::in_range<std::uint16_t>(tag), "a tag is not from 0 to 65535");
  return {{static_cast<std::byte*>(data), std::min(static_cast<std::size_t>(size), max_message)},
          static_cast<std::uint16_t>(tag),
          memory};
}

status start(void* comm, connection::role side, std::span<const part> parts, void** made) {
  connection& end = *static_cast<connection*>(comm);
  require(end.side == side, "a connection carries messages one way only");
  *made = plugin_state::start(end, parts);
  return *made != nullptr ? status::success : end.failure.load();
}

template <class Size>
status isend(void* comm, void* data, Size size, int tag, void* memory, void** made) {
  *made = nullptr;
  return guarded([&] {
    require(std::cmp_less_equal(size, max_message), "isend: a message has at most 1 GiB");
    const part message = part_of(data, size, tag, memory);
    return start(comm, connection::role::sender, std::span(&message, 1), made);
  });
}

template <class Size>
status irecv(void* comm, int count, void** data, Size* sizes, int* tags, void** memories,
             void** made) {
  *made = nullptr;
  return guarded([&] {
    require(count > 0 && std::cmp_less_equal(count, max_group), "irecv: it takes 1 to 8 buffers");
    std::array<part, max_group> room{};
    const std::span parts = std::span(room).first(static_cast<std::size_t>(count));
    for (std::size_t i = 0; i < parts.size(); ++i) {
      parts[i] = part_of(data[i], sizes[i], tags != nullptr ? tags[i] : 0,
                         memories != nullptr ? memories[i] : nullptr);
    }
    return start(comm, connection::role::receiver, parts, made);
  });
}

status iflush(void* /*comm*/, int /*count*/, void** /*data*/, int* /*sizes*/, void** /*memories*/,
              void** made) {
  *made = nullptr;
  return status::success;
}

status test(void* made, int* done, int* sizes) {
  request& work = *static_cast<request*>(made);
  *done = 0;
  const auto is_done = [&] {
    return work.now.load(std::memory_order_acquire) == request::stage::done;
  };
  const status polled = is_done() ? status::success : guarded([] { the_plugin().make_progress(); });
  if (!is_done()) return polled;
  if (work.outcome != status::success) return work.outcome;
  *done = 1;
  for (std::size_t i = 0; sizes != nullptr && i < work.parts.size(); ++i)
    sizes[i] = static_cast<int>(work.parts[i].buffer.size());
  work.now.store(request::stage::free, std::memory_order_release);
  return status::success;
}

status close_connection(void* comm) {
  return guarded([&] {
    if (comm != nullptr) the_plugin().close(*static_cast<connection*>(comm));
  });
}

status close_listener(void* comm) {
  return guarded([&] {
    if (comm != nullptr) {
      the_plugin().close(std::unique_ptr<listener>(static_cast<listener*>(comm)));
    }
  });
}

// Version 11 gives each communicator a context. Ours share everything, channels included.

status init_v11(void** context, std::uint64_t /*comm_id*/, void* /*config*/, logger log,
                void (* /*profiler*/)()) {
  const status outcome = init(log);
  *context = only_plugin;
  return outcome;
}

status listen_v11(void* /*context*/, int device, void* handle_bytes, void** comm) {
  return listen(device, handle_bytes, comm);
}

status connect_v11(void* /*context*/, int device, void* handle_bytes, void** comm,
                   void** device_handle) {
  return connect(device, handle_bytes, comm, device_handle);
}

status isend_v11(void* comm, void* data, std::size_t size, int tag, void* memory, void* /*profile*/,
                 void** made) {
  return isend(comm, data, size, tag, memory, made);
}

status irecv_v11(void* comm, int count, void** data, std::size_t* sizes, int* tags, void** memories,
                 void** /*profiles*/, void** made) {
  return irecv(comm, count, data, sizes, tags, memories, made);
}

status finalize(void* /*context*/) { return status::success; }

}  // namespace

extern "C" [[gnu::visibility("default")]] constinit const plugin_v8 ncclNetPlugin_v8{
    .name = plugin_name,
    .init = init,
    .devices = devices,
    .get_properties = get_properties,
    .listen = listen,
    .connect = connect,
    .accept = accept,
    .reg_mr = reg_mr,
    .reg_mr_dma_buf = nullptr,
    .dereg_mr = dereg_mr,
    .isend = isend,
    .irecv = irecv,
    .iflush = iflush,
    .test = test,
    .close_send = close_connection,
    .close_recv = close_connection,
    .close_listen = close_listener,
    .get_device_mr = nullptr,
    .irecv_consumed = nullptr,
};

extern "C" [[gnu::visibility("default")]] constinit const plugin_v11 ncclNetPlugin_v11{
    .name = plugin_name,
    .init = init_v11,
    .devices = devices,
    .get_properties = get_properties,
    .listen = listen_v11,
    .connect = connect_v11,
    .accept = accept,
    .reg_mr = reg_mr,
    .reg_mr_dma_buf = nullptr,
    .dereg_mr = dereg_mr,
    .isend = isend_v11,
    .irecv = irecv_v11,
    .iflush = iflush,
    .test = test,
    .close_send = close_connection,
    .close_recv = close_connection,
    .close_listen = close_listener,
    .get_device_mr = nullptr,
    .irecv_consumed = nullptr,
    .make_virtual_device = nullptr,
    .finalize = finalize,
    .set_attributes = nullptr,
};

}  // namespace nccl
