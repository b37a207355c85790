#pragma once

// `file`: awaitable reads and writes at explicit offsets.

#include <fcntl.h>

#include <cstdint>
#include <memory>
#include <string>

#include <usbrdma/core/detail/compilation.hpp>
#include <usbrdma/io/context.hpp>

namespace usbrdma::inline USBRDMA_ABI {
namespace detail {

struct open_file;

}  // namespace detail

/// A file with awaitable I/O at explicit offsets. Any number of calls may be in flight, and each
/// keeps the file open. A cancelled call ends when the kernel has let go of its buffer.
class file {
 public:
  /// Opens `path` with the flags of open(2), such as `O_RDWR | O_CREAT | O_DIRECT`.
  file(context& ctx, const std::string& path, int flags = O_RDONLY, mode_t mode = 0666)
      : file(ctx, open(path, flags, mode), path) {}

  /// Takes over an open descriptor. `name` is what errors call it.
  USBRDMA_DECL file(context& ctx, int descriptor, std::string name);

  file(file&&) noexcept = default;
  file& operator=(file&&) noexcept = default;
  ~file() = default;

  /// Fills `buffer` from byte `offset`, and returns the number of bytes read: fewer only where the
  /// file ends.
  template <detail::writable_buffer R>
  task<std::size_t> read(R&& buffer, std::uint64_t offset) const {
    return read_all(state_, std::as_writable_bytes(detail::span_of(buffer)), offset);
  }

  /// Writes all of `data` at byte `offset`.
  template <detail::readable_buffer R>
  task<> write(R&& data, std::uint64_t offset) const {
    return write_all(state_, std::as_bytes(detail::span_of(data)), offset);
  }

  /// Waits until what was written is on the disk.
  task<> sync() const { return sync_all(state_); }

  USBRDMA_DECL std::uint64_t size() const;
  USBRDMA_DECL int native_handle() const noexcept;

 private:
  using shared = std::shared_ptr<const detail::open_file>;

  USBRDMA_DECL static int open(const std::string& path, int flags, mode_t mode);
  USBRDMA_DECL static task<std::size_t> read_all(shared file, detail::bytes buffer,
                                                 std::uint64_t offset);
  USBRDMA_DECL static task<> write_all(shared file, detail::const_bytes data, std::uint64_t offset);
  USBRDMA_DECL static task<> sync_all(shared file);

  shared state_;
};

}  // namespace usbrdma::inline USBRDMA_ABI

#ifndef USBRDMA_SEPARATE_COMPILATION
#include <usbrdma/io/impl/file.ipp>
#endif
