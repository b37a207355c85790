#pragma once

// Moves a model's chunks through one machine: reading, hashing, writing and relaying.

#include <array>
#include <span>
#include <vector>

#include <usbrdma/core/detail/signal.hpp>
#include <usbrdma/core/when.hpp>
#include <usbrdma/models/detail/pacer.hpp>
#include <usbrdma/models/detail/peer.hpp>
#include <usbrdma/models/detail/source.hpp>
#include <usbrdma/models/detail/target.hpp>
#include <usbrdma/models/transfer.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

using models::stage;

/// Takes every chunk of a model through one machine: from its disk or from upstream, and on to its
/// disk and to everyone downstream.
///
/// Each worker sees one chunk through from start to end, and many run at once, which is what
/// overlaps the stages and bounds the memory. All ranks take chunks in the same order, so the
/// earliest unfinished one has a worker everywhere, and they cannot deadlock.
class pipeline : immovable {
 public:
  /// Whom to ask for a chunk, unless this is the source, and whom to offer it to.
  struct route {
    peer* upstream = nullptr;
    bool upstream_is_store = false;
    std::vector<peer*> downstream;
  };

  /// Chunks take the `routes` in turn.
  pipeline(context& ctx, const manifest& list, std::span<const route> routes,
           const models::transfer_options& options)
      : ctx_(&ctx),
        list_(&list),
        routes_(routes),
        options_(&options),
        cursor_(list),
        inflow_(options.rate_limit),
        outflow_(options.rate_limit) {
    report_.files = list.files();
    report_.bytes = list.bytes();
  }

  task<> send(source& original) {
    region<std::byte> memory = ctx_->allocate<std::byte>(workers * chunk_size);
    std::vector<task<>> all;
    for (std::size_t i = 0; i < workers; ++i) all.push_back(send_chunks(original, slot(memory, i)));
    co_await when_all(std::move(all));
  }

  task<> receive(target& copy) {
    // Two regions, so that a first copy never touches `old`, and a rerun never touches `fresh`.
    region<std::byte> fresh = ctx_->allocate<std::byte>(workers * chunk_size);
    region<std::byte> old = ctx_->allocate<std::byte>(workers * chunk_size);
    std::vector<task<>> all;
    for (std::size_t i = 0; i < workers; ++i) {
      all.push_back(receive_chunks(copy, slot(fresh, i), slot(old, i)));
    }
    co_await when_all(std::move(all));
    co_await make_aliases(copy, slot(fresh, 0), slot(old, 0));
  }

  const models::transfer_report& report() const noexcept { return report_; }

  /// The time that chunks have spent in a stage here. They queue at the slowest stage of the
  /// slowest rank, so that one has the most. Waiting for another rank is not counted.
  duration time_spent(stage where) const { return spent_.at(static_cast<std::size_t>(where)); }

 private:
  static constexpr std::size_t workers = 32;

  static bytes slot(region<std::byte>& memory, std::size_t index) {
    return memory.slice(index * chunk_size, chunk_size);
  }

  const route& route_of(chunk extent) const { return routes_[extent.id % routes_.size()]; }

  template <class T>
  task<T> timed(stage where, task<T> work) {
    struct stopwatch {
      ~stopwatch() { *total += clock::now() - start; }
      duration* total;
      time_point start = clock::now();
    };
    const stopwatch watch{&spent_[static_cast<std::size_t>(where)]};
    co_return co_await std::move(work);
  }

  task<digest> hash(const_bytes data) { return timed(stage::hash, hasher_(data)); }

  /// Zero where there is nothing to read.
  task<digest> read_and_hash(task<std::optional<bytes>> read) {
    const std::optional<bytes> data = co_await timed(stage::disk, std::move(read));
    if (!data) co_return digest{};
    co_return co_await hash(*data);
  }

  task<> send_chunks(source& original, bytes buffer) {
    while (const std::optional<chunk> extent = cursor_.next()) {
      const bytes data = co_await timed(stage::disk, original.read(*extent, buffer));
      const digest right = co_await hash(data);
      co_await forward(*extent, right, data);
      count(*extent);
    }
  }

  task<> receive_chunks(target& copy, bytes fresh, bytes old) {
    while (const std::optional<chunk> extent = cursor_.next()) {
      const std::uint64_t in_earlier_files = extent->id - (extent->offset / chunk_size);
      while (copy.one_at_a_time() && chunks_done_ < in_earlier_files) co_await progress_.wait();
      const time_point start = clock::now();
      const std::shared_ptr<incoming_file> file = copy.file_at(extent->file);
      spent_[static_cast<std::size_t>(stage::disk)] += clock::now() - start;
      co_await receive_chunk(*file, *extent, fresh, old);
      co_await copy_kept_chunks(*file, old);
      co_await timed(stage::disk, file->settle());
      count(*extent);
    }
  }

  task<> receive_chunk(incoming_file& file, chunk extent, bytes fresh, bytes old) {
    const digest in_partial = co_await read_and_hash(file.read_partial(extent, fresh));
    const digest in_old = co_await read_and_hash(file.read_old(extent, old));
    const chunk_request request{extent, {in_partial, in_old}};
    const route& way = route_of(extent);
    channel& wire = way.upstream->wire();
    co_await wire.send_value(request, way.upstream_is_store ? store_tag : tag_of(extent));
    const auto right = co_await wire.recv_value<digest>(tag_of(extent));

    if (request.needs(right)) {
      co_await fetch(*way.upstream, extent, right, fresh);
      co_await when_all(timed(stage::disk, file.write(extent, fresh)),
                        forward(extent, right, fresh));
    } else if (right == in_partial) {
      co_await forward(extent, right, fresh);
    } else {
      co_await when_all(timed(stage::disk, file.keep(extent, right, old)),
                        forward(extent, right, old));
    }
  }

  task<> fetch(peer& from, chunk extent, digest right, bytes buffer) {
    co_await timed(stage::rate_limit, inflow_.admit(extent.size));
    co_await timed(stage::link, from.receive(extent, buffer));
    const digest arrived = co_await hash(buffer.first(extent.size));
    if (arrived != right) throw from.corruption(extent, *list_);
    report_.bytes_received += extent.size;
  }

  task<> copy_kept_chunks(incoming_file& file, bytes buffer) {
    while (const std::optional<incoming_file::kept_chunk> kept = file.next_to_copy()) {
      const digest now = co_await read_and_hash(file.read_old(kept->extent, buffer));
      if (now != kept->hash) {
        throw error(errc::corrupt_data,
                    concat(quote_path(file.path()), " changed while it was being repaired"));
      }
      co_await timed(stage::disk, file.write(kept->extent, buffer));
    }
  }

  task<> make_aliases(target& copy, bytes fresh, bytes old) {
    thread_pool disk(1);
    for (;;) {
      const entry* unlinked = co_await disk.run([&copy] { return copy.link_aliases(); });
      if (unlinked == nullptr) break;
      uncached_file original = copy.open_original();
      const std::uint32_t index = list_->index_of(*unlinked);
      const std::shared_ptr<incoming_file> file = copy.file_at(index);
      for (std::uint64_t number = 0; number < unlinked->chunks(); ++number) {
        co_await copy_chunk(original, *file, chunk_of(*unlinked, index, number), fresh, old);
      }
    }
    co_await disk.run([&copy] { copy.finish(); });
  }

  task<> copy_chunk(uncached_file& from, incoming_file& to, chunk extent, bytes fresh, bytes old) {
    const bytes data = co_await from.read(fresh, extent.offset, extent.size);
    if (data.size() != extent.size) {
      throw error(errc::corrupt_data,
                  concat("the original of ", quote_path(to.path()), " changed during the copy"));
    }
    const digest right = co_await hash(data);
    const digest in_old = co_await read_and_hash(to.read_old(extent, old));
    if (in_old == right) {
      co_await to.keep(extent, right, old);
    } else {
      co_await to.write(extent, fresh);
    }
    co_await copy_kept_chunks(to, old);
    co_await to.settle();
  }

  task<> forward(chunk extent, digest right, const_bytes buffer) {
    std::vector<task<>> offers;
    for (peer* child : route_of(extent).downstream) {
      offers.push_back(offer(*child, extent, right, buffer.first(extent.size)));
    }
    return when_all(std::move(offers));
  }

  task<> offer(peer& child, chunk extent, digest right, const_bytes data) {
    const auto request = co_await child.wire().recv_value<chunk_request>(tag_of(extent));
    if (request.extent != extent) {
      throw error(errc::protocol_error, concat(child.name(), " asked for a chunk out of turn"));
    }
    const bool needed = request.needs(right);
    // Wait before sending the hash, or the child would count the wait as time on the link.
    if (needed) co_await timed(stage::rate_limit, outflow_.admit(extent.size));
    co_await child.wire().send_value(right, tag_of(extent));
    if (!needed) co_return;
    co_await child.wire().send(data, tag_of(extent), priority::bulk);
    report_.bytes_sent += extent.size;
  }

  void count(chunk extent) {
    done_ += extent.size;
    ++chunks_done_;
    progress_.notify_all();
    if (options_->on_progress) options_->on_progress(done_, report_.bytes);
  }

  context* ctx_;
  const manifest* list_;
  std::span<const route> routes_;
  const models::transfer_options* options_;
  chunk_cursor cursor_;
  hasher hasher_;
  pacer inflow_;
  pacer outflow_;
  std::array<duration, 4> spent_{};
  std::uint64_t done_ = 0;
  std::uint64_t chunks_done_ = 0;
  signal progress_;
  models::transfer_report report_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
