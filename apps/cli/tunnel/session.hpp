// All the connections that one channel carries, at either end.
#pragma once

#include <cstdio>
#include <map>
#include <optional>
#include <string>

#include "../units.hpp"
#include "stream.hpp"

namespace cli::tunnel {

inline void remark(const std::string& text) {
  std::fprintf(stderr, "usbrdma: %s\n", printable(text).c_str());
}

/// Whichever way it ends, every connection that is still open is reset.
class session {
 public:
  session(ur::context& ctx, frame_pool& pool, ur::channel& peer)
      : ctx_(&ctx), pool_(&pool), peer_(&peer) {}

  /// The serving end: connects to `target` for each client. Throws when the channel ends.
  ur::task<> serve(std::string target) {
    target_ = std::move(target);
    auto body = [this](ur::scope& tasks) { return receive_all(tasks); };
    co_await ur::with_scope(body);
  }

  /// The listening end: carries the connections of `clients`. Throws when the channel ends.
  ur::task<> carry(ur::task_queue<ur::socket>& clients) {
    auto body = [&](ur::scope& tasks) -> ur::task<> {
      tasks.spawn(receive_all(tasks));
      for (std::uint64_t id = 1;; ++id) {
        std::optional<ur::socket> client = co_await clients.pop();
        if (streams_.size() < max_streams) {
          out().send({id, header::kind::open});
          tasks.spawn(run_stream(id, std::move(client)));
        } else {
          remark("turned a client away: a tunnel carries at most 4096 connections at once");
        }
      }
    };
    co_await ur::with_scope(body);
  }

 private:
  outbox out() noexcept { return {*peer_, *tasks_, pending_}; }

  ur::task<> receive_all(ur::scope& tasks) {
    tasks_ = &tasks;
    return receive_frames(*peer_, *pool_, [this](frame arrived) { dispatch(std::move(arrived)); });
  }

  void dispatch(frame arrived) {
    const header head = arrived.head();
    const auto found = streams_.find(head.stream);
    if (head.what == header::kind::open) {
      expect(target_ && found == streams_.end(), "a connection that it may not open");
      if (streams_.size() == max_streams) return out().send({head.stream, header::kind::reset});
      return tasks_->spawn(run_stream(head.stream, std::nullopt));
    }
    if (found == streams_.end()) return;  // It has ended here, and the far end will hear so.
    switch (head.what) {
      case header::kind::data: return found->second.on_data(std::move(arrived));
      case header::kind::credit: return found->second.on_credit(head.value);
      case header::kind::refused:
        remark("reset a client: " + peer_->peer_id() + " cannot connect to its --to address");
        [[fallthrough]];
      case header::kind::reset: return found->second.on_reset();
      default: expect(false, "a frame of an unknown kind");
    }
  }

  /// `client` is empty at the serving end.
  ur::task<> run_stream(std::uint64_t id, std::optional<ur::socket> client) {
    stream& flow = streams_.try_emplace(id, *ctx_, *pool_, out(), id).first->second;
    ur::task<> work = client ? flow.relay(std::move(*client)) : reach_target(flow, id);
    const ur::result<> outcome =
        co_await ur::attempt(ur::with_stop_token(std::move(work), flow.stop_token()));
    streams_.erase(id);
    if (!outcome && outcome.code() != ur::errc::cancelled) out().send({id, header::kind::reset});
  }

  ur::task<> reach_target(stream& flow, std::uint64_t id) {
    ur::result<ur::socket> target = co_await ur::attempt(ur::socket::connect(*ctx_, *target_));
    if (target) {
      flow.on_credit(window);
      out().send({id, header::kind::credit, window});
      co_await flow.relay(std::move(target).value());
    } else if (target.code() != ur::errc::cancelled) {
      remark(target.error().what());
      out().send({id, header::kind::refused});
    }
  }

  ur::context* ctx_;
  frame_pool* pool_;
  ur::channel* peer_;
  ur::scope* tasks_ = nullptr;
  std::optional<std::string> target_;
  backlog pending_;
  std::map<std::uint64_t, stream> streams_;
};

}  // namespace cli::tunnel
