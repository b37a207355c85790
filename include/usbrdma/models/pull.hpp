#pragma once

// `models::pull`: fetches a model from a store into a local cache.

#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/io/thread_pool.hpp>
#include <usbrdma/models/detail/cache.hpp>
#include <usbrdma/models/detail/missing_shards.hpp>
#include <usbrdma/models/detail/pipeline.hpp>
#include <usbrdma/models/detail/store_client.hpp>
#include <usbrdma/models/detail/store_probe.hpp>

namespace usbrdma::inline USBRDMA_ABI {
namespace models {

struct pull_options : transfer_options {
  pull_options() {}  // NOLINT(modernize-use-equals-default): GCC 12 mishandles aggregates.

  /// The cache's folder, which is made if need be. Any number of processes may share it. By
  /// default it is `usbrdma/models` in `$XDG_CACHE_HOME` or `~/.cache`.
  std::filesystem::path cache;
  /// The most bytes that the models in it may take together. The cache remembers it, and zero
  /// stands for the last that was given.
  std::uint64_t cache_size = 0;
  /// Keeps the model from eviction until `unpin`.
  bool pin = false;
  /// Hashes the cached files even if their sizes and times are as they were left.
  bool verify = false;
  channel_options channel;
};

enum class pull_outcome : std::uint8_t {
  hit,      ///< The store confirmed the cached copy, and no weights moved.
  fetched,  ///< Some or all of it came from the store.
  offline,  ///< The store cannot be reached, and the cached copy may be out of date.
};

/// A model in the local cache. No process evicts it while this object lives.
class cached_model {
 public:
  /// The model's folder, or the file that was named.
  const std::filesystem::path& path() const noexcept { return report_.path; }
  pull_outcome outcome() const noexcept { return outcome_; }
  const transfer_report& report() const noexcept { return report_; }

 private:
  friend detail::internal;

  cached_model(detail::weights::cache_locks hold, pull_outcome outcome, transfer_report report)
      : hold_(std::move(hold)), outcome_(outcome), report_(std::move(report)) {}

  detail::weights::cache_locks hold_;
  pull_outcome outcome_;
  transfer_report report_;
};

}  // namespace models

namespace detail::weights {

/// One call of `models::pull`.
class puller : immovable {
 public:
  puller(context& ctx, std::string address, const std::string& name,
         const models::pull_options& options)
      : ctx_(&ctx),
        address_(std::move(address)),
        name_(model_name(name)),
        options_(&options),
        excluded_(options.exclude),
        cache_(open_cache(options)),
        entry_(cache_entry::named(cache_, name_, excluded_)),
        locks_(cache_) {}

  task<models::cached_model> run() {
    const time_point start = clock::now();
    co_await locks_.acquire(cache_locks::in_use(entry_), cache_locks::mode::shared);
    co_await disk_.run([this] { examine(); });
    // Before the lock, so that pulls of one model wait for a silent store together.
    std::optional<opened_store> opened;
    if (can_do_without_store()) opened.emplace(co_await attempt(open_store()));
    const digest seen = record_.fingerprint;
    co_await locks_.acquire(cache_locks::fetching(entry_), cache_locks::mode::exclusive);
    co_await disk_.run([this] { examine(); });
    co_await remember_size();
    if (!opened || record_.fingerprint != seen) {
      // Another pull may have fetched a later version than the one that was listed.
      if (opened && *opened) co_await opened->value()->leave();
      opened.emplace(co_await attempt(open_store()));
    }
    const models::pull_outcome outcome = co_await bring_up_to_date(*opened);
    co_await disk_.run([this] {
      if (options_->pin) entry_.set_pinned(true);
      entry_.mark_used();
      warn_of_missing_shards(entry_.files(), record_.list);
    });
    locks_.release(cache_locks::fetching(entry_));

    report_.path = entry_.files();
    if (!record_.list.is_folder()) report_.path /= fs::path(name_).filename();
    report_.files = record_.list.files();
    report_.bytes = record_.list.bytes();
    report_.elapsed = clock::now() - start;
    co_return internal::make<models::cached_model>(std::move(locks_), outcome, report_);
  }

 private:
  using opened_store = result<std::unique_ptr<store_client>>;

  static fs::path open_cache(const models::pull_options& options) {
    const fs::path given = cache_or_default(options.cache);
    make_folders(given);
    std::error_code failure;
    fs::path cache = fs::canonical(given, failure);
    if (failure) throw path_failure("use the cache", given, failure.value());
    return cache;
  }

  /// A store that answers, if only to refuse, is not down.
  static bool means_down(std::error_code code) {
    return code == errc::connection_refused || code == errc::connection_reset ||
           code == errc::timed_out || code == errc::peer_lost || code == errc::host_not_found ||
           code == std::errc::host_unreachable || code == std::errc::network_unreachable ||
           code == std::errc::network_down;
  }

  void examine() {
    record_ = entry_.read().value_or(cache_record());
    intact_ = record_.fingerprint == entry_.fingerprint_of(record_.list);
    capacity_ = cache_size_file(cache_).read();
  }

  /// Makes a change that a hit can do without.
  template <std::invocable Change>
  void unless_read_only(Change change) const {
    try {
      if (!locks_.read_only()) change();
    } catch (const error& failure) {
      if (!means_read_only(failure.code())) throw;
      log(log_level::info, failure.what());
    }
  }

  task<> remember_size() {
    if (options_->cache_size == 0 || options_->cache_size == capacity_) co_return;
    capacity_ = options_->cache_size;
    co_await locks_.acquire(cache_locks::accounting, cache_locks::mode::exclusive);
    co_await disk_.run(
        [this] { unless_read_only([this] { cache_size_file(cache_).write(capacity_); }); });
    locks_.release(cache_locks::accounting);
  }

  bool is_usable() const { return intact_ && !options_->verify; }
  bool can_do_without_store() const { return is_usable() && record_.store == address_; }

  task<std::unique_ptr<store_client>> open_store() const {
    open_request request(name_);
    request.excluded = excluded_;
    auto opening = store_client::open(*ctx_, address_, std::move(request), options_->channel);
    if (!can_do_without_store()) co_return co_await std::move(opening);
    auto ends = co_await when_any(std::move(opening), store_probe::fail_if_silent(*ctx_, address_));
    co_return std::move(std::get<0>(ends)).value();  // NOLINT(*-unchecked-optional-access)
  }

  /// A store of the first release ignores the patterns.
  void check_exclusions(const manifest& offered) const {
    const auto is_excluded = [this](const entry& each) {
      return excluded_.match(each.name, each.is_folder());
    };
    if (!offered.is_folder() || std::ranges::none_of(offered.entries, is_excluded)) return;
    throw error(errc::version_mismatch, concat("the store at ", printable(address_),
                                               " is too old to exclude files: upgrade it"));
  }

  task<models::pull_outcome> bring_up_to_date(const opened_store& opened) {
    if (means_down(opened.code()) && is_usable()) {
      use_offline(opened.error());
      co_return models::pull_outcome::offline;
    }
    store_client& client = *opened.value();
    const bool current = intact_ && record_.list.entries == client.list().entries;
    if (!current || options_->verify) {
      const result<> fetched = co_await attempt(fetch(client));
      if (!fetched) co_await client.leave();
      fetched.value();
    } else if (record_.store != address_ || record_.name.empty()) {
      record_.store = address_;
      record_.name = name_;
      co_await disk_.run([this] { unless_read_only([this] { entry_.write(record_); }); });
    }
    co_await client.leave();
    co_return report_.bytes_received == 0 ? models::pull_outcome::hit
                                          : models::pull_outcome::fetched;
  }

  void use_offline(const error& failure) const {
    if (record_.store != address_) {
      throw error(failure.code(), concat(failure.what(), ". The cached ", quote(name_),
                                         " is from another store, ", printable(record_.store)));
    }
    log(log_level::warn, "the store is down, so the cached ", quote(name_),
        " is used unchecked: ", failure.what());
  }

  /// Refuses to replace a pinned model from another store, where its name may mean another model.
  void protect_pin(const manifest& offered) const {
    if (record_.store.empty() || record_.store == address_ || !entry_.is_pinned() ||
        record_.list.entries == offered.entries) {
      return;
    }
    throw error(errc::access_denied,
                concat("the cached ", quote(name_), " is pinned, and is from another store, ",
                       printable(record_.store), ". Unpin it to have it replaced."));
  }

  footprint footprint_of(const manifest& offered) const {
    footprint need{offered.bytes()};
    for (const entry& each : offered.entries) {
      std::error_code absent;
      const std::uint64_t held = fs::file_size(entry_.files() / each.name, absent);
      const entry* known = record_.list.find(each.name);
      if (absent || each.alias || (intact_ && known != nullptr && *known == each)) continue;
      need.likely_overlap = std::max(need.likely_overlap, held);
      if (held != each.size) need.sure_overlap = std::max(need.sure_overlap, held);
    }
    return need;
  }

  task<> fetch(store_client& client) {
    check_exclusions(client.list());
    if (const std::optional<error>& refusal = locks_.read_only()) throw error(*refusal);
    if (capacity_ == 0) {
      throw error(errc::invalid_argument, concat("the cache ", quote_path(cache_),
                                                 " has no size yet. Give it one, as with ",
                                                 "--cache-size 500GB, which it remembers."));
    }
    co_await locks_.acquire(cache_locks::accounting, cache_locks::mode::exclusive);
    co_await disk_.run([this, &client] {
      protect_pin(client.list());
      evictor(cache_, capacity_).make_room(entry_, name_, footprint_of(client.list()));
      record_ = {address_, client.list(), digest(), name_, excluded_};
      entry_.write(record_);
    });
    locks_.release(cache_locks::accounting);

    target copy = co_await disk_.run([this] {
      entry_.prune(record_.list);
      return target(*ctx_, record_.list, entry_.files() / "");
    });
    const pipeline::route way{&client.store(), true, {}};
    pipeline chunks(*ctx_, record_.list, std::span(&way, 1), *options_);
    co_await client.with_store_error(chunks.receive(copy));
    co_await client.finish();
    co_await disk_.run([this, &copy] {
      copy.sync_names();
      record_.fingerprint = entry_.fingerprint_of(record_.list);
      entry_.write(record_);
    });
    report_ = chunks.report();
  }

  context* ctx_;
  std::string address_;
  std::string name_;
  const models::pull_options* options_;
  exclusions excluded_;
  fs::path cache_;
  std::uint64_t capacity_ = 0;
  cache_entry entry_;
  cache_locks locks_;
  thread_pool disk_{1};
  cache_record record_;
  bool intact_ = false;
  models::transfer_report report_;
};

}  // namespace detail::weights

namespace models {

/// Brings the file, split GGUF or folder called `name` from the store at `address` into a cache,
/// moving only the chunks that the cache lacks, and evicting the least recently used models to make
/// room. Concurrent pulls of one model fetch it once.
///
/// If the store is down, or does not answer within 750 ms, a whole copy that came from it is used,
/// with a warning. A cache that is read-only serves what it has. If the model
/// cannot fit, this throws `std::errc::no_space_on_device` and evicts nothing. What a cancelled or
/// killed pull has fetched is kept for the next.
inline task<cached_model> pull(context& ctx, std::string address, std::string name,
                               pull_options options) {
  detail::weights::puller call(ctx, std::move(address), name, options);
  co_return co_await call.run();
}

/// Lets a model be evicted again. Throws if the cache, or with no path the default, lacks it.
/// `exclude` has the patterns that it was pulled with.
inline void unpin(const std::filesystem::path& cache, const std::string& name,
                  const std::vector<std::string>& exclude = {}) {
  using namespace detail::weights;
  const fs::path folder = cache_or_default(cache);
  const cache_entry entry = cache_entry::named(folder, model_name(name), exclusions(exclude));
  if (!entry.is_recorded()) {
    throw error(std::make_error_code(std::errc::no_such_file_or_directory),
                detail::concat("the cache ", quote_path(folder), " has no ", detail::quote(name)));
  }
  entry.set_pinned(false);
}

}  // namespace models
}  // namespace usbrdma::inline USBRDMA_ABI
