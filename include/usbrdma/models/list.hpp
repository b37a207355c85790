#pragma once

// `models::list_store` and `models::list_cache`: which models are where.

#include <algorithm>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <usbrdma/models/detail/cache.hpp>
#include <usbrdma/models/detail/catalogue.hpp>
#include <usbrdma/models/detail/store_client.hpp>

namespace usbrdma::inline USBRDMA_ABI::models {

struct model_info {
  /// What `pull` takes.
  std::string name;
  std::uint64_t files = 0;
  std::uint64_t bytes = 0;
};

struct cached_model_info : model_info {
  std::filesystem::path path;
  /// The address that it was last pulled from.
  std::string store;
  bool pinned = false;
  /// False if a pull was interrupted or is under way, or the files have changed since.
  bool whole = false;
};

struct cache_info {
  std::filesystem::path path;
  /// The `cache_size` that it remembers, or zero.
  std::uint64_t size = 0;
  /// Sorted by name.
  std::vector<cached_model_info> models;
};

/// The models at the store that listens on `address`, sorted by name: GGUF files, folders with a
/// configuration or weights, Hugging Face repositories, and whatever else lies at the top.
inline task<std::vector<model_info>> list_store(context& ctx, std::string address,
                                                channel_options options = {}) {
  using namespace detail::weights;
  open_request request(".");
  request.is_listing = true;
  const std::unique_ptr<store_client> client =
      co_await store_client::open(ctx, address, request, options);
  co_await client->leave();
  std::vector<model_info> all;
  for (const auto& [name, each] : catalogue::of(client->list())) {
    all.push_back({name, each.files, each.bytes});
  }
  co_return all;
}

/// What is in a cache, by default the one of `pull`. It blocks, and changes nothing.
inline cache_info list_cache(const std::filesystem::path& cache = {}) {
  using namespace detail::weights;
  cache_info found{cache_or_default(cache), 0, {}};
  if (std::error_code ignored; cache.empty() && !fs::exists(found.path, ignored)) return found;
  found.size = cache_size_file(found.path).read();
  for (const cache_entry& entry : cache_entry::all_in(found.path)) {
    const cache_record record = entry.read().value_or(cache_record());
    cached_model_info& model = found.models.emplace_back();
    model.name = record.name.empty() ? entry.label() : record.name;
    model.files = record.list.files();
    model.bytes = record.list.bytes();
    model.path = entry.files();
    if (!record.list.is_folder()) model.path /= record.list.named_file;
    model.store = record.store;
    model.pinned = entry.is_pinned();
    model.whole = record.fingerprint == entry.fingerprint_of(record.list);
  }
  std::ranges::sort(found.models, {}, &model_info::name);
  return found;
}

}  // namespace usbrdma::inline USBRDMA_ABI::models
