#pragma once

// `models::open`: reads parts of a model from a store, with no local copy.

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include <usbrdma/models/detail/store_client.hpp>

namespace usbrdma::inline USBRDMA_ABI {
namespace detail::weights {

/// Fetches byte ranges from a store into the caller's memory.
class range_reader : immovable {
 public:
  explicit range_reader(std::unique_ptr<store_client> client) : client_(std::move(client)) {}

  store_client& client() const noexcept { return *client_; }

  static task<> read(std::shared_ptr<range_reader> self, std::string name, std::uint64_t offset,
                     bytes into) {
    range wanted{self->file_number(name, offset, into.size()), offset, into};
    if (self->failure_) throw error(*self->failure_);
    std::vector<task<>> all;
    for (std::size_t i = 0; i < std::min(workers, into.size() / chunk_size + 2); ++i) {
      all.push_back(self->read_chunks(wanted));
    }
    const result<> outcome =
        co_await attempt(self->client_->with_store_error(when_all(std::move(all))));
    if (outcome) co_return;
    if (self->failure_) throw error(*self->failure_);
    self->fail(outcome.error());
    outcome.value();
  }

 private:
  static constexpr std::size_t workers = 32;

  /// What is left to ask for.
  struct range {
    std::uint32_t file;
    std::uint64_t offset;
    bytes into;
  };

  std::uint32_t file_number(const std::string& name, std::uint64_t offset, std::size_t size) const {
    const manifest& list = client_->list();
    const entry* file = list.find(name);
    if (file == nullptr || file->is_folder()) {
      throw system_failure(ENOENT, concat("cannot read ", quote(name), " of the served model"));
    }
    if (!fits(offset, size, file->size)) {
      throw error(errc::out_of_range, concat("cannot read ", size, " bytes at offset ", offset,
                                             " of ", quote(name), ", which has ", file->size));
    }
    return list.index_of(*file);
  }

  task<> read_chunks(range& rest) {
    peer& store = client_->store();
    while (!rest.into.empty()) {
      const auto size = static_cast<std::uint32_t>(
          std::min<std::uint64_t>(rest.into.size(), chunk_size - rest.offset % chunk_size));
      const chunk_request request{{next_id_++, rest.offset, rest.file, size}};
      const bytes place = rest.into.first(size);
      rest.offset += size;
      rest.into = rest.into.subspan(size);

      co_await store.wire().send_value(request, store_tag);
      const auto right = co_await store.wire().recv_value<digest>(tag_of(request.extent));
      co_await store.receive(request.extent, place);
      const digest arrived = co_await hasher_(place);
      if (arrived != right) throw store.corruption(request.extent, client_->list());
    }
  }

  /// Ends the connection, or the store would wait for ever to deliver what was asked for.
  void fail(const error& cause) {
    // Other reads were not cancelled themselves, so they get `errc::closed`.
    const bool stopped = cause.code() == errc::cancelled;
    failure_ =
        stopped ? error(errc::closed, "the served model was closed by a cancelled read") : cause;
    client_->store().wire().reset();
  }

  std::unique_ptr<store_client> client_;
  hasher hasher_;
  std::uint64_t next_id_ = 0;
  std::optional<error> failure_;
};

}  // namespace detail::weights

namespace models {

struct served_file {
  /// Relative to the model's folder, or just the file's name where the model is not a folder.
  std::string name;
  std::uint64_t size = 0;
};

/// A model at a store, of which any part can be read with no local copy. It comes from `open`.
class served_model {
 public:
  /// Sorted by name.
  std::vector<served_file> files() const {
    std::vector<served_file> all;
    for (const detail::weights::entry& each : state_->client().list().entries) {
      if (!each.is_folder()) all.push_back({each.name, each.size});
    }
    return all;
  }

  /// Fills `buffer` from byte `offset` of a file, and checks it against the store's hashes. A
  /// region is filled with no copy. Any number of reads may be in flight.
  ///
  /// An unknown file, or a range beyond its end (`errc::out_of_range`), fails only this call. After
  /// any other failure, such as `errc::source_changed` or a cancellation, the buffer's contents are
  /// unspecified and the model must be opened again.
  template <detail::writable_buffer R>
  task<> read(std::string file, std::uint64_t offset, R&& buffer) {
    return detail::weights::range_reader::read(state_, std::move(file), offset,
                                               std::as_writable_bytes(detail::span_of(buffer)));
  }

  /// Closes the connection to the store, which otherwise logs a lost client.
  task<> close() { return state_->client().leave(); }

 private:
  friend detail::internal;

  explicit served_model(std::shared_ptr<detail::weights::range_reader> state)
      : state_(std::move(state)) {}

  std::shared_ptr<detail::weights::range_reader> state_;
};

/// Opens the file, split GGUF or folder called `name` at the store that listens on `address`.
inline task<served_model> open(context& ctx, std::string address, std::string name,
                               channel_options options = {}) {
  using namespace detail::weights;
  const open_request request(name);
  std::unique_ptr<store_client> client =
      co_await store_client::open(ctx, address, request, options);
  co_return detail::internal::make<served_model>(std::make_shared<range_reader>(std::move(client)));
}

}  // namespace models
}  // namespace usbrdma::inline USBRDMA_ABI
