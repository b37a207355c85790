// The messages between rank 0 and a rank that it started, over ssh's standard input and output.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/io/context.hpp>

#include "../process_family.hpp"

namespace cli::ssh {

using message = std::vector<std::string>;

inline std::optional<std::size_t> to_count(std::string_view text) {
  std::size_t count = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc{} || rest != text.data() + text.size()) return {};
  return count;
}

inline void make_nonblocking(int descriptor) {
  const int flags = checked(::fcntl(descriptor, F_GETFL), "fcntl");
  checked(::fcntl(descriptor, F_SETFL, flags | O_NONBLOCK), "fcntl");
}

/// A message is a line with the number of its fields, and then each as a line with its size,
/// followed by its bytes.
class pipe_writer {
 public:
  pipe_writer(usbrdma::context& ctx, owned_descriptor to) : ctx_(&ctx), to_(std::move(to)) {
    make_nonblocking(to_.get());
  }

  /// Nothing happens if the reader has gone. The next read from it says so.
  usbrdma::task<> write(std::string text) {
    for (std::string_view rest = text; !rest.empty();) {
      const ssize_t count = ::write(to_.get(), rest.data(), rest.size());
      if (count < 0 && errno == EPIPE) co_return;
      if (count < 0 && errno == EAGAIN) {
        co_await ctx_->writable(to_.get());
      } else {
        rest.remove_prefix(static_cast<std::size_t>(checked(count, "writing to ssh")));
      }
    }
  }

  usbrdma::task<> send(const message& fields) {
    std::string text = std::to_string(fields.size()) + '\n';
    for (const std::string& each : fields) text += std::to_string(each.size()) + '\n' + each;
    return write(std::move(text));
  }

  void close() { to_ = {}; }

 private:
  usbrdma::context* ctx_;
  owned_descriptor to_;
};

class pipe_reader {
 public:
  pipe_reader(usbrdma::context& ctx, owned_descriptor from) : ctx_(&ctx), from_(std::move(from)) {
    make_nonblocking(from_.get());
  }

  /// Without its end. A very long line comes in parts. Nothing once the pipe has closed.
  usbrdma::task<std::optional<std::string>> line() {
    for (;;) {
      std::optional<std::string> next = ready_line();
      if (next || ended_) co_return next;
      co_await ctx_->readable(from_.get());
    }
  }

  /// The same, and nothing if it would have to wait.
  std::optional<std::string> ready_line() {
    while (pending_.find('\n') == std::string::npos && pending_.size() < longest_line) {
      if (fill()) continue;
      if (!ended_ || pending_.empty()) return {};
      break;
    }
    const std::size_t end = std::min(pending_.find('\n'), pending_.size());
    std::string text = pending_.substr(0, end);
    pending_.erase(0, end + 1);
    return text;
  }

  /// Nothing if the pipe closes first.
  usbrdma::task<std::optional<message>> receive() {
    const std::optional<std::size_t> count = co_await number(max_fields);
    if (!count) co_return std::nullopt;
    message fields(*count);
    for (std::string& each : fields) {
      const std::optional<std::size_t> size = co_await number(longest_field);
      if (!size) co_return std::nullopt;
      while (pending_.size() < *size && !ended_) {
        if (!fill()) co_await ctx_->readable(from_.get());
      }
      if (pending_.size() < *size) co_return std::nullopt;
      each = pending_.substr(0, *size);
      pending_.erase(0, *size);
    }
    co_return fields;
  }

 private:
  static constexpr std::size_t longest_line = 1 << 16;
  static constexpr std::size_t longest_field = 1 << 22;
  static constexpr std::size_t max_fields = 1024;

  /// Returns whether there was anything to read.
  bool fill() {
    std::array<char, 4096> block{};
    const ssize_t count = ::read(from_.get(), block.data(), block.size());
    if (count < 0 && errno == EAGAIN) return false;
    pending_.append(block.data(), static_cast<std::size_t>(checked(count, "reading from ssh")));
    ended_ = count == 0;
    return !ended_;
  }

  usbrdma::task<std::optional<std::size_t>> number(std::size_t most) {
    const std::optional<std::string> text = co_await line();
    if (!text) co_return std::nullopt;
    const std::optional<std::size_t> count = to_count(*text);
    if (count && *count <= most) co_return count;
    throw usbrdma::error(usbrdma::errc::protocol_error,
                         "something else wrote to ssh's output: " + printable(text->substr(0, 80)));
  }

  usbrdma::context* ctx_;
  owned_descriptor from_;
  std::string pending_;
  bool ended_ = false;
};

}  // namespace cli::ssh
