#pragma once

#include <unistd.h>

#include <utility>

namespace usbrdma::detail {

/// Owns a file descriptor.
class descriptor {
 public:
  descriptor() = default;
  explicit descriptor(int number) noexcept : number_(number) {}
  descriptor(descriptor&& other) noexcept : number_(other.release()) {}

  descriptor& operator=(descriptor&& other) noexcept {
    descriptor old(std::move(other));
    std::swap(number_, old.number_);
    return *this;
  }

  ~descriptor() {
    // Linux frees the number whatever this returns, and `file::sync` is where write errors show.
    if (number_ >= 0) static_cast<void>(::close(number_));
  }

  int get() const noexcept { return number_; }
  explicit operator bool() const noexcept { return number_ >= 0; }
  int release() noexcept { return std::exchange(number_, -1); }

 private:
  int number_ = -1;
};

}  // namespace usbrdma::detail
