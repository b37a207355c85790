#pragma once

// `models::serve`: the store, which serves the models in a folder.

#include <chrono>
#include <filesystem>
#include <vector>

#include <usbrdma/channel/listener.hpp>
#include <usbrdma/core/scope.hpp>
#include <usbrdma/core/when.hpp>
#include <usbrdma/models/detail/pacer.hpp>
#include <usbrdma/models/detail/peer.hpp>
#include <usbrdma/models/detail/source.hpp>

namespace usbrdma::inline USBRDMA_ABI {
namespace detail::weights {

/// Answers the clients of one served folder. Each names one model, and then asks for chunks of it.
class store : immovable {
 public:
  store(context& ctx, const fs::path& folder, std::uint64_t rate_limit)
      : ctx_(&ctx), outflow_(rate_limit) {
    std::error_code failure;
    folder_ = fs::canonical(folder / ".", failure);
    if (failure) throw path_failure("serve", folder, failure.value());
  }

  task<> accept_clients(listener& listening, scope& clients) {
    for (;;) {
      channel next = co_await listening.accept();
      clients.spawn(serve_client(std::move(next)));
    }
  }

 private:
  static constexpr std::size_t max_clients = 256;
  static constexpr std::size_t workers = 16;
  static constexpr std::chrono::seconds time_to_name_a_model{60};

  /// Serves one client. A failure ends only that client's connection.
  task<> serve_client(channel wire) {
    const std::string name = wire.peer_id();
    peer client(wire, name);
    ++clients_;
    const result<> outcome = co_await attempt(run_session(client));
    --clients_;
    if (outcome.code() == errc::cancelled || outcome.code() == errc::closed) co_return;
    if (!outcome) {
      log(log_level::warn, "client ", name, ": ", outcome.error().what());
      co_await client.send_failure(outcome.code(), concat("the store: ", outcome.error().what()));
    }
    static_cast<void>(co_await attempt(wire.close()));  // It may have left already.
  }

  task<> run_session(peer& client) {
    const auto read_name = [](record_reader& in) { return in.get_text("model name", PATH_MAX); };
    const std::string name = co_await with_timeout(
        client.receive_message(message_kind::open, read_name), time_to_name_a_model);
    if (clients_ > max_clients) {
      throw error(errc::limit_exceeded, concat("it has ", max_clients, " clients already"));
    }
    std::function<listing()> scan = [top = folder_, name] { return scanner::of_name(top, name); };
    source model = co_await source::open(*ctx_, std::move(scan));
    log(log_level::info, "client ", client.name(), " opens ", quote(name));
    record_writer list = start_message(message_kind::list);
    model.list().write(list);
    co_await client.send_message(list);

    co_await when_any(answer_requests(client, model),
                      client.receive_message(message_kind::finished));
    co_await model.check_unchanged();
    const record_writer finished = start_message(message_kind::finished);
    co_await client.send_message(finished);
  }

  task<> answer_requests(peer& client, source& model) {
    co_await client.wire().probe(store_tag);  // A cache hit never asks, and needs no buffers.
    region<std::byte> memory = ctx_->allocate<std::byte>(workers * chunk_size);
    std::vector<task<>> all;
    for (std::size_t i = 0; i < workers; ++i) {
      all.push_back(answer_in_turn(client, model, memory.slice(i * chunk_size, chunk_size)));
    }
    co_await when_all(std::move(all));
  }

  task<> answer_in_turn(peer& client, source& model, bytes buffer) {
    for (;;) {
      const auto request = co_await client.wire().recv_value<chunk_request>(store_tag);
      check_range(request.extent, model.list());
      const bytes data = co_await model.read(request.extent, buffer);
      const digest right = co_await hasher_(data);
      co_await client.wire().send_value(right, tag_of(request.extent));
      if (!request.needs(right)) continue;
      co_await outflow_.admit(data.size());
      co_await client.wire().send(data, tag_of(request.extent), priority::bulk);
    }
  }

  context* ctx_;
  fs::path folder_;
  hasher hasher_;
  pacer outflow_;
  std::size_t clients_ = 0;
};

}  // namespace detail::weights

namespace models {

/// Lets every client of `listening` read what is in `folder`, through `pull` or `open`, until the
/// task is stopped or the listener closed. No name or link leads a client out of the folder, but to
/// the blobs of a Hugging Face snapshot. A client's mistakes are logged, and end only that client.
///
/// `rate_limit` is in bytes a second, for all clients together. Zero is no limit.
inline task<> serve(context& ctx, listener& listening, std::filesystem::path folder,
                    std::uint64_t rate_limit = 0) {
  detail::weights::store server(ctx, folder, rate_limit);
  co_await with_scope([&](scope& clients) { return server.accept_clients(listening, clients); });
}

}  // namespace models
}  // namespace usbrdma::inline USBRDMA_ABI
