// Loads the plugin as NCCL does, and wraps both versions in one API. The benchmark uses it too.
#pragma once

#include <dlfcn.h>

#include <array>
#include <cstdarg>
#include <cstdio>
#include <mutex>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>

#include "abi.hpp"

namespace nccl {

/// A call did not return success.
struct refusal : std::runtime_error {
  refusal(status code, const std::string& what) : std::runtime_error(what), code(code) {}

  status code;
};

using handle_bytes = std::array<std::byte, handle_size>;

/// Each `try_` call returns null for "not yet".
class host {
 public:
  host(const char* library, int version) : library_(::dlopen(library, RTLD_NOW | RTLD_LOCAL)) {
    if (library_ == nullptr) throw std::runtime_error(::dlerror());
    const void* table = ::dlsym(library_, ("ncclNetPlugin_v" + std::to_string(version)).c_str());
    if (table == nullptr) throw std::runtime_error(::dlerror());
    if (version == 8) {
      v8 = static_cast<const plugin_v8*>(table);
      check(v8->init(record), "init");
    } else {
      v11 = static_cast<const plugin_v11*>(table);
      int traffic_class = -1;
      check(v11->init(&context_, 1, &traffic_class, record, nullptr), "init");
    }
  }

  host(const host&) = delete;
  host& operator=(const host&) = delete;

  ~host() {
    if (v11 != nullptr && v11->finalize(context_) != status::success) std::abort();
    if (::dlclose(library_) != 0) std::abort();
  }

  void* listen(handle_bytes& handle) const {
    void* listen_comm = nullptr;
    check(v8 ? v8->listen(0, handle.data(), &listen_comm)
             : v11->listen(context_, 0, handle.data(), &listen_comm),
          "listen");
    return listen_comm;
  }

  void* try_connect(handle_bytes& handle) const {
    void* comm = nullptr;
    check(v8 ? v8->connect(0, handle.data(), &comm, nullptr)
             : v11->connect(context_, 0, handle.data(), &comm, nullptr),
          "connect");
    return comm;
  }

  /// Closes the listener once it has a connection.
  void* try_accept(void* listen_comm) const {
    void* comm = nullptr;
    check((v8 ? v8->accept : v11->accept)(listen_comm, &comm, nullptr), "accept");
    if (comm != nullptr) close_listen(listen_comm);
    return comm;
  }

  void* reg_mr(void* comm, std::span<std::byte> memory, int type = host_memory) const {
    void* made = nullptr;
    check((v8 ? v8->reg_mr : v11->reg_mr)(comm, memory.data(), memory.size(), type, &made),
          "regMr");
    return made;
  }

  void dereg_mr(void* comm, void* memory) const {
    check((v8 ? v8->dereg_mr : v11->dereg_mr)(comm, memory), "deregMr");
  }

  void* try_send(void* comm, std::span<std::byte> data, void* memory, int tag = 0) const {
    void* request = nullptr;
    check(v8 ? v8->isend(comm, data.data(), static_cast<int>(data.size()), tag, memory, &request)
             : v11->isend(comm, data.data(), data.size(), tag, memory, nullptr, &request),
          "isend");
    return request;
  }

  void* try_recv(void* comm, std::span<std::byte> buffer, void* memory) const {
    void* request = reinterpret_cast<void*>(1);  // The hint that newer hosts pass.
    void* data = buffer.data();
    std::size_t size = buffer.size();
    int narrow_size = static_cast<int>(size);
    int tag = 0;
    check(v8 ? v8->irecv(comm, 1, &data, &narrow_size, &tag, &memory, &request)
             : v11->irecv(comm, 1, &data, &size, &tag, &memory, nullptr, &request),
          "irecv");
    return request;
  }

  /// The length of the message, once the request is done.
  std::optional<std::size_t> test(void* request) const {
    int done = 0;
    int length = -1;
    check((v8 ? v8->test : v11->test)(request, &done, &length), "test");
    return done != 0 ? std::optional<std::size_t>(length) : std::nullopt;
  }

  void close_send(void* comm) const {
    check((v8 ? v8->close_send : v11->close_send)(comm), "close");
  }
  void close_recv(void* comm) const {
    check((v8 ? v8->close_recv : v11->close_recv)(comm), "close");
  }

  void close_listen(void* listen_comm) const {
    check((v8 ? v8->close_listen : v11->close_listen)(listen_comm), "closeListen");
  }

  /// All that the plugin has logged in this process. A warning's line starts with "WARN".
  static std::string log() {
    const std::lock_guard lock(journal().mutex);
    return journal().text;
  }

  const plugin_v8* v8 = nullptr;
  const plugin_v11* v11 = nullptr;

 private:
  struct shared_text {
    std::mutex mutex;
    std::string text;
  };

  static shared_text& journal() {
    static auto* const only = new shared_text;  // The plugin's thread outlives static objects.
    return *only;
  }

  static void record(int level, unsigned long /*flags*/, const char* /*file*/, int /*line*/,
                     const char* format, ...) {
    std::array<char, 1024> line{};
    std::va_list arguments;
    va_start(arguments, format);
    std::vsnprintf(line.data(), line.size(), format, arguments);
    va_end(arguments);
    const std::lock_guard lock(journal().mutex);
    journal().text += (level == log_warn ? "WARN " : "INFO ") + std::string(line.data()) + "\n";
  }

  static void check(status result, const char* call) {
    if (result == status::success) return;
    throw refusal(result, call + (" gave " + std::to_string(static_cast<int>(result))) +
                              ", and the log is:\n" + log());
  }

  void* library_;
  void* context_ = nullptr;
};

}  // namespace nccl
