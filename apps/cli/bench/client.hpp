// The calling side of `usbrdma bench`, which makes the traffic and times it.
#pragma once

#include <chrono>
#include <stdexcept>
#include <vector>

#include "../units.hpp"
#include "histogram.hpp"
#include "plan.hpp"

namespace cli::bench {

using steady = std::chrono::steady_clock;
using seconds = std::chrono::duration<double>;

struct measurement {
  seconds elapsed{};
  std::uint64_t operations = 0;
  /// Payload, in both directions for a ping-pong.
  std::uint64_t bytes = 0;
  /// From the start of an operation to its completion; half the round trip for a ping-pong.
  histogram times;
};

class client {
 public:
  client(ur::context& ctx, ur::channel& server, const plan& work)
      : server_(&server),
        work_(work),
        memory_(ctx.allocate<std::byte>(memory_needed(work))),
        slots_(make_slots(work, memory_)) {
    if (work.op == operation::pingpong) echoes_ = ctx.allocate<std::byte>(memory_needed(work));
  }

  ur::task<> agree() {
    co_await server_->send_value(work_);
    const ur::result<answer> heard = co_await ur::attempt(
        ur::with_timeout(server_->recv_value<answer>(), std::chrono::minutes(5)));
    if (!heard) {
      throw ur::error(heard.code(), server_->peer_id() +
                                        " is no `usbrdma bench --listen`, or it has gone: " +
                                        heard.error().what());
    }
    const answer reply = heard.value();
    if (reply.outcome != verdict::accepted) {
      throw std::runtime_error(printable(server_->peer_id()) +
                               " refused: " + explain(reply.outcome));
    }
    theirs_ = reply.memory;
  }

  /// Starts operations for `length`. The clock stops when the server has checked the last of them.
  ur::task<measurement> run_phase(seconds length) {
    current_ = {};
    const steady::time_point start = steady::now();
    deadline_ = start + std::chrono::duration_cast<steady::duration>(length);
    std::vector<ur::task<>> streams;
    streams.reserve(slots_.size());
    for (slot& each : slots_) streams.push_back(drive(each));
    co_await ur::when_all(std::move(streams));
    const tally seen = co_await server_->recv_value<tally>();

    current_.elapsed = steady::now() - start;
    current_.bytes = current_.operations * work_.size * (work_.op == operation::pingpong ? 2 : 1);
    total_operations_ += current_.operations;
    if (seen.wrong != 0) fail("wrong bytes reached the listener");
    if (work_.op != operation::read && seen.operations != total_operations_) {
      fail("the listener counted " + std::to_string(seen.operations) + " of " +
           std::to_string(total_operations_) + " operations");
    }
    co_return std::move(current_);
  }

 private:
  [[noreturn]] static void fail(const std::string& what) {
    throw std::runtime_error("verification failed: " + what);
  }

  ur::task<> drive(slot& mine) {
    switch (work_.op) {
      case operation::write: co_await write_all(mine); break;
      case operation::read: co_await read_all(mine); break;
      case operation::pingpong: co_await ping_all(mine); break;
      default: co_await send_all(mine);
    }
    co_await server_->send(mine.buffer.first(0), mine.tag);
  }

  /// Counts an operation that took `time`, and says whether to start another.
  bool completed(slot& mine, steady::duration time, steady::time_point now) {
    current_.times.add(time);
    ++current_.operations;
    ++mine.message;
    return now < deadline_;
  }

  ur::task<> send_all(slot& mine) {
    // Reading the clock costs as much as sending a small message, so most of those go untimed.
    const int untimed = work_.size <= 1024 ? 31 : 0;
    for (bool more = true; more;) {
      for (int i = 0; i < untimed; ++i, ++mine.message, ++current_.operations) {
        mine.contents().fill(mine.buffer);
        co_await server_->send(mine.buffer, mine.tag);
      }
      mine.contents().fill(mine.buffer);
      const steady::time_point start = steady::now();
      co_await server_->send(mine.buffer, mine.tag);
      const steady::time_point end = steady::now();
      more = completed(mine, end - start, end);
    }
  }

  ur::task<> write_all(slot& mine) {
    for (bool more = true; more;) {
      mine.contents().fill(mine.buffer);
      const steady::time_point start = steady::now();
      co_await server_->write(mine.buffer, theirs_.slice(mine.offset, work_.size));
      const steady::time_point end = steady::now();
      // The server checks its buffer before this slot writes to it again.
      co_await server_->send_value(std::byte{}, mine.tag);
      co_await server_->recv_value<std::byte>(mine.tag);
      more = completed(mine, end - start, end);
    }
  }

  ur::task<> read_all(slot& mine) {
    for (bool more = true; more;) {
      const std::size_t offset = (mine.message + mine.index) % read_offsets * alignment;
      const steady::time_point start = steady::now();
      co_await server_->read(mine.buffer, theirs_.slice(offset, work_.size));
      const steady::time_point end = steady::now();
      if (read_source().from(offset, mine.coverage()).mismatch(mine.buffer)) {
        fail("a read brought wrong bytes");
      }
      more = completed(mine, end - start, end);
    }
  }

  ur::task<> ping_all(slot& mine) {
    const std::span<std::byte> echo = echoes_.slice(mine.offset, work_.size);
    for (bool more = true; more;) {
      mine.contents().fill(mine.buffer);
      const steady::time_point start = steady::now();
      co_await server_->send(mine.buffer, mine.tag);
      const std::size_t length = co_await server_->recv(echo, mine.tag);
      const steady::time_point end = steady::now();
      if (length != echo.size() || mine.contents().mismatch(echo)) fail("an echo came back wrong");
      more = completed(mine, (end - start) / 2, end);
    }
  }

  ur::channel* server_;
  plan work_;
  ur::region<std::byte> memory_;
  ur::region<std::byte> echoes_;
  std::vector<slot> slots_;
  ur::remote<std::byte> theirs_;
  steady::time_point deadline_;
  measurement current_;
  std::uint64_t total_operations_ = 0;
};

}  // namespace cli::bench
