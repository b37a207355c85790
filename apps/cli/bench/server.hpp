// The listening side of `usbrdma bench`.
#pragma once

#include <chrono>
#include <cstdio>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "../units.hpp"
#include "plan.hpp"

namespace cli::bench {

class server {
 public:
  /// All its clients together may use `memory_limit` bytes.
  server(ur::context& ctx, std::uint64_t memory_limit) : ctx_(&ctx), free_memory_(memory_limit) {}

  ur::task<> serve_one(ur::listener& listener) {
    ur::channel client = co_await listener.accept();
    co_await serve(client);
  }

  ur::task<> serve_all(ur::listener& listener) {
    auto accept_all = [&](ur::scope& clients) -> ur::task<> {
      for (;;) {
        ur::channel client = co_await listener.accept();
        clients.spawn(serve_and_report(std::move(client)));
      }
    };
    co_await ur::with_scope(accept_all);
  }

 private:
  /// Holds part of the memory limit for one client.
  class reservation {
   public:
    reservation(std::uint64_t& pool, std::uint64_t bytes) : pool_(&pool), bytes_(bytes) {
      pool -= bytes;
    }
    reservation(const reservation&) = delete;
    reservation& operator=(const reservation&) = delete;
    ~reservation() { *pool_ += bytes_; }

   private:
    std::uint64_t* pool_;
    std::uint64_t bytes_;
  };

  ur::task<> serve_and_report(ur::channel client) {
    try {
      co_await serve(client);
    } catch (const std::runtime_error& failure) {
      std::fprintf(stderr, "usbrdma: %s\n", printable(failure.what()).c_str());
    }
  }

  verdict judge(const plan& work) const {
    if (work.version != protocol_version) return verdict::unknown_version;
    if (work.op > operation::rate || work.size == 0 || work.depth == 0 || work.depth > deepest) {
      return verdict::malformed;
    }
    return fits_in(work, free_memory_) ? verdict::accepted : verdict::too_large;
  }

  ur::task<> serve(ur::channel& client) {
    const std::string name = printable(client.peer_id());
    const plan work = co_await ur::with_timeout(client.recv_value<plan>(), std::chrono::minutes(1));
    answer reply;
    reply.outcome = judge(work);
    if (reply.outcome != verdict::accepted) {
      co_await client.send_value(reply);
      co_await client.close();
      throw std::runtime_error("refused " + name + ": " + explain(reply.outcome));
    }

    const reservation held(free_memory_, memory_needed(work));
    ur::region<std::byte> memory = ctx_->allocate<std::byte>(memory_needed(work));
    std::optional<ur::grant<std::byte>> grant;
    if (work.op == operation::write) grant.emplace(client.expose(memory, ur::access::write));
    if (work.op == operation::read) {
      read_source().fill(memory.slice(0, work.size + read_offsets * alignment));
      grant.emplace(client.expose(memory, ur::access::read));
    }
    if (grant) reply.memory = grant->remote();
    co_await client.send_value(reply);

    std::vector<slot> slots = make_slots(work, memory);
    tally seen;
    for (int phase = 0; phase < phases; ++phase) {
      std::vector<ur::task<>> streams;
      streams.reserve(slots.size());
      for (slot& each : slots) streams.push_back(answer_slot(client, work.op, each, seen));
      co_await ur::when_all(std::move(streams));
      co_await client.send_value(seen);
    }
    co_await client.close();
    if (seen.wrong != 0) throw std::runtime_error("wrong bytes arrived from " + name);
    std::printf("served %s\n", name.c_str());
    std::fflush(stdout);
  }

  static ur::task<> answer_slot(ur::channel& client, operation op, slot& mine, tally& seen) {
    // One-sided data is in the buffer already, and the message only says so.
    const bool one_sided = op == operation::write || op == operation::read;
    std::byte notice{};
    const std::span<std::byte> inbox = one_sided ? std::span(&notice, 1) : mine.buffer;
    for (;; ++mine.message, ++seen.operations) {
      const std::size_t length = co_await client.recv(inbox, mine.tag);
      if (length == 0) co_return;
      // The client checks an echo, outside the time that it measures.
      const bool intact = op == operation::pingpong || !mine.contents().mismatch(mine.buffer);
      if (!intact || length != inbox.size()) ++seen.wrong;
      if (one_sided || op == operation::pingpong) co_await client.send(inbox, mine.tag);
    }
  }

  ur::context* ctx_;
  std::uint64_t free_memory_;
};

}  // namespace cli::bench
