// Processes that each load the plugin, and the traffic between them.
#pragma once

#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <future>
#include <random>
#include <source_location>
#include <vector>

#include "host.hpp"
#include "support/hosts.hpp"
#include "support/process.hpp"

namespace test {

/// An assertion for a child process.
inline void demand(bool holds, std::source_location place = std::source_location::current()) {
  if (holds) return;
  throw std::runtime_error(ur::detail::concat(place.file_name(), ":", place.line(),
                                              " does not hold. The log is:\n", nccl::host::log()));
}

/// Repeats `call` until its result is something.
template <class Call>
auto poll(Call call, std::source_location place = std::source_location::current()) {
  const auto deadline = std::chrono::steady_clock::now() + 100s;
  for (;; std::this_thread::sleep_for(300us)) {
    if (auto found = call()) return found;
    demand(std::chrono::steady_clock::now() < deadline, place);
  }
}

/// Demands that `call` fails with `code`, and that a warning holds `words`.
inline void refuses(const std::function<void()>& call, nccl::status code, const std::string& words,
                    std::source_location place = std::source_location::current()) {
  const std::size_t before = nccl::host::log().size();
  try {
    call();
  } catch (const nccl::refusal& failure) {
    const std::string log = nccl::host::log();
    demand(failure.code == code, place);
    return demand(log.find(words, log.find("WARN", before)) != std::string::npos, place);
  }
  demand(false, place);
}

/// One of two processes.
struct rank {
  /// Gives the other rank a value, and waits for its own.
  template <class T>
  T swap(T value) const {
    demand(::send(line, &value, sizeof value, MSG_NOSIGNAL) == sizeof value);
    demand(::recv(line, &value, sizeof value, MSG_WAITALL) == sizeof value);
    return value;
  }

  void barrier() const { swap('.'); }

  int number;
  int line;
};

/// The plugin reads its environment once and never ends, so each scene has processes of its own.
inline void on_two_ranks(const std::function<void(const rank&)>& scene) {
  std::array<int, 2> ends{};
  REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0);
  std::deque<child_process> children;
  for (const int number : {0, 1}) {
    children.emplace_back([&] {
      ::close(ends.at(1 - number));
      scene({number, ends.at(number)});
      std::exit(0);  // With its destructors, while the plugin's thread runs.
    });
  }
  for (const int end : ends) ::close(end);
  for (child_process& child : children) CHECK(child.wait() == 0);
}

/// One end of a connection, with a registered buffer for each request that it can hold.
class comm {
 public:
  enum class way { out, in };

  comm(const nccl::host& net, void* made, way direction, std::size_t index, std::size_t room)
      : net_(&net),
        comm_(made),
        way_(direction),
        index_(index),
        room_(room),
        memory_(room * nccl::max_requests),
        registration_(net.reg_mr(made, memory_)) {}

  comm(const comm&) = delete;
  comm& operator=(const comm&) = delete;
  ~comm() { close(); }

  /// In NCCL's order, which frees the memory before it closes.
  void close() {
    if (comm_ == nullptr) return;
    net_->dereg_mr(comm_, registration_);
    memory_ = std::vector<std::byte>();
    way_ == way::out ? net_->close_send(comm_) : net_->close_recv(comm_);
    comm_ = nullptr;
  }

  /// Starts the next message, whose length a receiver knows only to check it.
  void start(std::size_t length) {
    const std::span<std::byte> buffer = buffer_of(done_ + pending_.size());
    if (way_ == way::out) {
      std::memcpy(buffer.data(), content(done_ + pending_.size()), length);
      pending_.emplace_back(net_->try_send(comm_, buffer.first(length), registration_), length);
    } else {
      std::memset(buffer.data(), 0, buffer.size());
      pending_.emplace_back(net_->try_recv(comm_, buffer, registration_), length);
    }
    demand(pending_.back().first != nullptr);
  }

  /// Whether the oldest request is done. It must then have left the right bytes, and no others.
  bool reap() {
    const auto [request, length] = pending_.front();
    const std::optional<std::size_t> found = net_->test(request);
    if (!found) return false;
    const std::span<std::byte> buffer = buffer_of(done_);
    demand(*found == length && std::memcmp(buffer.data(), content(done_), length) == 0);
    demand(way_ == way::out || length == room_ || buffer[length] == std::byte{0});
    pending_.pop_front();
    ++done_;
    return true;
  }

  void finish() {
    while (!pending_.empty()) poll([&] { return reap(); });
  }

  /// Keeps every request busy with messages of all lengths, until `total` are done.
  bool advance_to(std::size_t total) {
    while (!pending_.empty() && reap()) continue;
    while (pending_.size() < nccl::max_requests && done_ + pending_.size() < total) {
      const std::size_t dice = scramble(done_ + pending_.size());
      start(dice % 8 == 0 ? 0 : dice % 8 == 1 ? room_ : dice % room_);
    }
    return done_ >= total;
  }

  bool is_last_done() const { return net_->test(pending_.back().first).has_value(); }
  void* get() const { return comm_; }

 private:
  std::span<std::byte> buffer_of(std::size_t number) {
    return std::span(memory_).subspan(number % nccl::max_requests * room_, room_);
  }

  std::size_t scramble(std::size_t number) const {
    return (((index_ << 20) + number + 1) * 0x9e3779b97f4a7c15) >> 24;
  }

  const std::byte* content(std::size_t number) const {
    static const std::vector<std::uint64_t> noise = [] {
      std::vector<std::uint64_t> words(1 << 17);
      std::ranges::generate(words, std::mt19937_64(1));
      return words;
    }();
    return reinterpret_cast<const std::byte*>(noise.data()) + (scramble(number) % (1 << 19));
  }

  const nccl::host* net_;
  void* comm_;
  way way_;
  std::size_t index_;
  std::size_t room_;
  std::vector<std::byte> memory_;
  void* registration_;
  std::deque<std::pair<void*, std::size_t>> pending_;
  std::size_t done_ = 0;
};

/// A connection each way for each of `rooms`, made by one thread that alternates its calls.
struct mesh {
  /// With no `other`, the process connects to itself.
  mesh(const nccl::host& net, const rank* other, const std::vector<std::size_t>& rooms) {
    std::vector<nccl::handle_bytes> handles(rooms.size());
    std::vector<void*> doors;
    for (nccl::handle_bytes& handle : handles) {
      doors.push_back(net.listen(handle));
      if (other != nullptr) handle = other->swap(handle);
    }
    std::vector<void*> senders(rooms.size());
    std::vector<void*> receivers(rooms.size());
    poll([&] {
      for (std::size_t i = 0; i < rooms.size(); ++i) {
        if (senders[i] == nullptr) senders[i] = net.try_connect(handles[i]);
        if (receivers[i] == nullptr) receivers[i] = net.try_accept(doors[i]);
      }
      return std::ranges::count(senders, nullptr) + std::ranges::count(receivers, nullptr) == 0;
    });
    for (std::size_t i = 0; i < rooms.size(); ++i) {
      out.emplace_back(net, senders[i], comm::way::out, i, rooms[i]);
      in.emplace_back(net, receivers[i], comm::way::in, i, rooms[i]);
    }
  }

  /// Moves `count` more messages on each connection from number `first` on, in a thread of its own.
  void exchange(std::size_t count, std::size_t first = 0) {
    total += count;
    const auto all_done = [&] {
      bool done = true;
      for (std::size_t i = first; i < out.size(); ++i) {
        done &= out[i].advance_to(total);
        done &= in[i].advance_to(total);
      }
      return done;
    };
    std::async(std::launch::async, [&] { poll(all_done); }).get();
  }

  std::deque<comm> out;
  std::deque<comm> in;
  std::size_t total = 0;
};

}  // namespace test
