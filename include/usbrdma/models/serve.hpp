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
#include <usbrdma/models/transfer.hpp>

namespace usbrdma::inline USBRDMA_ABI {
namespace detail::weights {

/// Answers the clients of one served folder. Each names one model, and then asks for chunks of it.
class store : immovable {
 public:
  store(context& ctx, const fs::path& folder, const models::transfer_options& options)
      : ctx_(&ctx), outflow_(options.rate_limit) {
    rules_.unserved = exclusions(options.exclude);
    rules_.follow_links = options.follow_links;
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
    const open_request request = co_await with_timeout(
        client.receive_message(message_kind::open, open_request::read), time_to_name_a_model);
    if (clients_ > max_clients) {
      throw error(errc::limit_exceeded, concat("it has ", max_clients, " clients already"));
    }
    scan_rules rules = rules_;
    rules.excluded = request.excluded;
    rules.skip_faults = request.is_listing;
    std::function<listing()> scan = [top = folder_, name = request.name, rules] {
      return scanner::of_name(top, name, rules);
    };
    source model = co_await source::open(*ctx_, std::move(scan));
    log(log_level::info, "client ", client.name(), " opens ", quote(request.name));
    const record_writer list = list_message(model.list());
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
  scan_rules rules_;
  hasher hasher_;
  pacer outflow_;
  std::size_t clients_ = 0;
};

}  // namespace detail::weights

namespace models {

/// Lets every client of `listening` read what is in `folder`, through `pull` or `open`, until the
/// task is stopped or the listener closed. No name leads a client out of the folder. Nor does a
/// link, without `follow_links`, but to the blobs of a Hugging Face repository. A client's mistakes
/// are logged, and end only that client.
///
/// `rate_limit` is for all clients together, and `on_progress` is not called.
inline task<> serve(context& ctx, listener& listening, std::filesystem::path folder,
                    transfer_options options) {
  detail::weights::store server(ctx, folder, options);
  co_await with_scope([&](scope& clients) { return server.accept_clients(listening, clients); });
}

inline task<> serve(context& ctx, listener& listening, std::filesystem::path folder,
                    std::uint64_t rate_limit = 0) {
  transfer_options options;
  options.rate_limit = rate_limit;
  return serve(ctx, listening, std::move(folder), std::move(options));
}

}  // namespace models
}  // namespace usbrdma::inline USBRDMA_ABI
