#pragma once

// The bodies for io/file.hpp.

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <limits>

#include <usbrdma/core/detail/waiter.hpp>

namespace usbrdma::inline USBRDMA_ABI {
namespace detail {

struct open_file {
  event_loop* loop;
  descriptor owned;
  std::string path;
};

/// One call on a file. It yields a count of bytes.
class file_awaiter final : public waiter, file_request {
 public:
  struct request {
    const open_file* file;
    call what;
    bytes buffer;
    std::uint64_t offset;
  };

  explicit file_awaiter(const request& wanted) : file_(wanted.file) {
    what = wanted.what;
    descriptor = wanted.file->owned.get();
    buffer = wanted.buffer.first(std::min(wanted.buffer.size(), largest_call));
    offset = wanted.offset;
  }

  std::size_t await_resume() const {
    if (result_ >= 0) return static_cast<std::size_t>(result_);
    const char* verb = what == call::read ? "read " : what == call::write ? "write " : "sync ";
    const std::string step = concat("cannot ", verb, quote(file_->path));
    if (result_ == -ECANCELED || result_ == -EINTR) throw cancellation(step);
    throw system_failure(static_cast<int>(-result_), step);
  }

 private:
  /// Makes the call in the blocking pool, for a backend without file I/O.
  class fallback final : public blocking_call {
   public:
    explicit fallback(file_request& wanted) : request_(&wanted) {}

   private:
    void perform() noexcept override {
      const int file = request_->descriptor;
      const bytes memory = request_->buffer;
      const auto at = static_cast<off_t>(request_->offset);
      switch (request_->what) {
        case call::read: result_ = ::pread(file, memory.data(), memory.size(), at); break;
        case call::write: result_ = ::pwrite(file, memory.data(), memory.size(), at); break;
        case call::sync: result_ = ::fsync(file); break;
      }
      if (result_ < 0) result_ = -errno;
    }

    void run() noexcept override { request_->on_complete(result_); }

    file_request* request_;
    long result_ = 0;
  };

  static constexpr std::size_t largest_call = std::size_t{64} << 20;

  void start() override {
    if (!fits(offset, buffer.size(), std::numeric_limits<off_t>::max()))
      return on_complete(-EINVAL);
    if (!file_->loop->kernel().submit(*this)) file_->loop->offload(fallback_);
  }

  void on_cancel() noexcept override { file_->loop->kernel().cancel(*this); }

  void on_complete(long result) noexcept override {
    result_ = result;
    finish();
  }

  const open_file* file_;
  fallback fallback_{*this};
  long result_ = -ECANCELED;
};

inline std::uint64_t size_of(const open_file& file) {
  struct stat status{};
  check(::fstat(file.owned.get(), &status), "fstat");
  return static_cast<std::uint64_t>(status.st_size);
}

inline operation<file_awaiter> call_on(const open_file& file, file_request::call what, bytes buffer,
                                       std::uint64_t offset) {
  return operation<file_awaiter>({&file, what, buffer, offset});
}

}  // namespace detail

file::file(context& ctx, int descriptor, std::string name)
    : state_(std::make_shared<const detail::open_file>(detail::open_file{
          &detail::loop_of(ctx), detail::descriptor(descriptor), std::move(name)})) {}

std::uint64_t file::size() const { return detail::size_of(*state_); }
int file::native_handle() const noexcept { return state_->owned.get(); }

int file::open(const std::string& path, int flags, mode_t mode) {
  const bool whole = path.find('\0') == std::string::npos;
  const int descriptor = whole ? ::open(path.c_str(), flags | O_CLOEXEC, mode) : -1;
  if (descriptor >= 0) return descriptor;
  const int number = whole ? errno : EINVAL;
  throw detail::system_failure(number, detail::concat("cannot open ", detail::quote(path)));
}

task<std::size_t> file::read_all(shared file, detail::bytes buffer, std::uint64_t offset) {
  std::size_t done = 0;
  while (done < buffer.size()) {
    const std::size_t count = co_await detail::call_on(*file, detail::file_request::call::read,
                                                       buffer.subspan(done), offset + done);
    done += count;
    // Under O_DIRECT, asking again at an unaligned end of file would be an error.
    if (count == 0 || (done < buffer.size() && offset + done == detail::size_of(*file))) break;
  }
  co_return done;
}

task<> file::write_all(shared file, detail::const_bytes data, std::uint64_t offset) {
  for (std::size_t done = 0; done < data.size();) {
    done += co_await detail::call_on(*file, detail::file_request::call::write,
                                     detail::unconst(data.subspan(done)), offset + done);
  }
}

task<> file::sync_all(shared file) {
  co_await detail::call_on(*file, detail::file_request::call::sync, {}, 0);
}

}  // namespace usbrdma::inline USBRDMA_ABI
