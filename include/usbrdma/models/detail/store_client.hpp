#pragma once

// The client's end of a connection to a model store.

#include <memory>
#include <string>

#include <usbrdma/channel/connect.hpp>
#include <usbrdma/core/when.hpp>
#include <usbrdma/models/detail/peer.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

/// A connection to a store, about one model.
class store_client : immovable {
 public:
  static task<std::unique_ptr<store_client>> open(context& ctx, std::string address,
                                                  open_request wanted, channel_options options) {
    const record_writer request = wanted.message();
    channel wire = co_await connect(ctx, address, options);
    auto client = std::make_unique<store_client>(std::move(wire), address);
    co_await client->with_store_error(client->store_.send_message(request));
    client->list_ = co_await client->store_.receive_message(message_kind::list, read_list);
    co_return client;
  }

  store_client(channel wire, const std::string& address)
      : wire_(std::move(wire)), store_(wire_, concat("the store at ", printable(address))) {}

  const manifest& list() const noexcept { return list_; }
  peer& store() noexcept { return store_; }

  /// Runs `work`. A store that fails sends its error and closes, so this throws that error in place
  /// of `errc::closed`.
  task<> with_store_error(task<> work) {
    const result<> outcome = co_await attempt(std::move(work));
    if (outcome.code() == errc::closed) {
      static_cast<void>(co_await attempt(store_.receive_message(message_kind::failure)));
      if (store_.reported()) throw error(*store_.reported());
    }
    outcome.value();
  }

  /// Has the store confirm that the model is still as it was listed.
  task<> finish() {
    const record_writer finished = start_message(message_kind::finished);
    co_await with_store_error(store_.send_message(finished));
    co_await store_.receive_message(message_kind::finished);
  }

  /// Closes the channel. All the data has arrived, so an error in closing is ignored.
  task<> leave() { static_cast<void>(co_await attempt(wire_.close())); }

 private:
  channel wire_;
  peer store_;
  manifest list_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
