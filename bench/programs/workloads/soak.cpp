// Two-way messages, writes and reads of random sizes, with every byte checked. The number is a
// seed.

#include <cstdio>
#include <filesystem>
#include <random>
#include <vector>

#include "bench/pattern.hpp"
#include "side.hpp"

namespace workloads {
namespace {

class soaker {
 public:
  soaker(side& self, ur::channel& peer) : self_(&self), peer_(&peer), deadline_(self.deadline()) {}

  ur::task<> run() {
    ur::region<std::byte> exposed = touched(largest);
    const ur::grant<std::byte> grant = peer_->expose(exposed, ur::access::read_write);
    co_await peer_->send_value(grant.remote());
    const auto theirs = co_await peer_->recv_value<ur::remote<std::byte>>();

    std::vector<ur::task<>> work;
    for (std::uint64_t stream = 1; stream <= streams; ++stream) {
      work.push_back(send_all(stream));
      work.push_back(receive_all(stream));
    }
    work.push_back(write_and_read_back(theirs));
    work.push_back(watch_resources());
    co_await ur::when_all(std::move(work));
    co_await part(*peer_);
    std::printf(
        "{\"bytes\": %zu, \"operations\": %zu, \"memory_gained\": %td, \"descriptors_gained\": "
        "%td}\n",
        bytes_, operations_, memory_gained_, descriptors_gained_);
  }

 private:
  static constexpr std::uint64_t streams = 6;
  static constexpr std::size_t largest = 4 << 20;

  /// The sizes and contents of one stream, which its two ends work out alike.
  class script {
   public:
    script(std::uint64_t seed, std::uint64_t stream, bool from_caller)
        : name_(seed * 64 + stream * 2 + (from_caller ? 1 : 0)),
          // The first streams keep to small messages, of which many are in flight at once.
          magnitudes_(stream <= 2 ? 14 : 23),
          random_(name_) {}

    std::size_t next_size() {
      const std::uint64_t limit = std::uint64_t{1} << (random_() % magnitudes_);
      ++count;
      return 1 + random_() % limit;
    }

    cli::pattern contents() const { return {name_, count}; }

    std::uint64_t count = 0;

   private:
    std::uint64_t name_;
    unsigned magnitudes_;
    std::mt19937_64 random_;
  };

  /// Resident from the start, so that it does not look like growth.
  ur::region<std::byte> touched(std::size_t size) {
    ur::region<std::byte> memory = self_->ctx.allocate<std::byte>(size);
    cli::pattern(0, 0).fill(memory);
    return memory;
  }

  ur::task<> send_all(std::uint64_t stream) {
    script plan(self_->numbers.at(0), stream, self_->calling);
    ur::region<std::byte> buffer = touched(largest);
    const auto priority = static_cast<ur::priority>(stream % 3);
    while (steady::now() < deadline_) {
      const std::span<std::byte> message = buffer.slice(0, plan.next_size());
      plan.contents().fill(message);
      co_await peer_->send(message, ur::tag{stream}, priority);
      if (plan.count % 64 == 0) co_await self_->ctx.sleep(1ms);
    }
    co_await peer_->send(buffer.slice(0, 0), ur::tag{stream}, priority);
    co_await peer_->send_value(plan.count, ur::tag{stream}, priority);
  }

  ur::task<> receive_all(std::uint64_t stream) {
    script plan(self_->numbers.at(0), stream, !self_->calling);
    ur::region<std::byte> buffer = touched(largest);
    for (;;) {
      const std::size_t length = co_await peer_->recv(buffer, ur::tag{stream});
      if (length == 0) break;
      require(length == plan.next_size(), "each message arrives once, in order");
      require(!plan.contents().mismatch(buffer.slice(0, length)), "each message is intact");
      verified(length);
    }
    const auto sent = co_await peer_->recv_value<std::uint64_t>(ur::tag{stream});
    require(sent == plan.count, "every message arrives");
  }

  /// A late write from a failed lane would spoil what a later read finds.
  ur::task<> write_and_read_back(ur::remote<std::byte> theirs) {
    script plan(self_->numbers.at(0), streams + 1, self_->calling);
    ur::region<std::byte> written = touched(largest);
    ur::region<std::byte> found = touched(largest);
    while (steady::now() < deadline_) {
      const std::size_t size = plan.next_size();
      plan.contents().fill(written.slice(0, size));
      co_await peer_->write(written.slice(0, size), theirs.slice(0, size));
      co_await peer_->read(found.slice(0, size), theirs.slice(0, size));
      require(!plan.contents().mismatch(found.slice(0, size)), "a read finds the last write");
      verified(size);
      verified(size);
    }
  }

  /// Descriptors are first counted before any fault, and memory once the pools have filled.
  ur::task<> watch_resources() {
    const auto descriptors = [] {
      return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
    };
    co_await self_->ctx.sleep(500ms);
    const std::ptrdiff_t descriptors_before = descriptors();
    co_await self_->ctx.sleep(self_->length / 5);
    const std::int64_t memory_before = resident_bytes("VmRSS:");
    co_await self_->ctx.sleep(deadline_ - steady::now());
    descriptors_gained_ = descriptors() - descriptors_before;
    memory_gained_ = resident_bytes("VmRSS:") - memory_before;
  }

  void verified(std::size_t size) {
    bytes_ += size;
    ++operations_;
  }

  side* self_;
  ur::channel* peer_;
  steady::time_point deadline_;
  std::size_t bytes_ = 0;
  std::size_t operations_ = 0;
  std::ptrdiff_t memory_gained_ = 0;
  std::ptrdiff_t descriptors_gained_ = 0;
};

}  // namespace

ur::task<> soak(side& self) {
  ur::channel peer = co_await self.open();
  soaker traffic(self, peer);
  co_await traffic.run();
}

}  // namespace workloads
