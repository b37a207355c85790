#pragma once

// `models::sync`: copies a model from rank 0 to every other rank of a group.

#include <exception>
#include <filesystem>
#include <map>
#include <optional>
#include <vector>

#include <usbrdma/group/detail/communicator.hpp>
#include <usbrdma/group/join.hpp>
#include <usbrdma/io/thread_pool.hpp>
#include <usbrdma/models/detail/measure_links.hpp>
#include <usbrdma/models/detail/missing_shards.hpp>
#include <usbrdma/models/detail/pipeline.hpp>

namespace usbrdma::inline USBRDMA_ABI {
namespace models {

struct sync_report : transfer_report {
  /// What the group waited for most, and where. Every rank reports the same. For `stage::link`, the
  /// rank is the one at the receiving end.
  stage bottleneck = stage::link;
  int bottleneck_rank = 0;
};

}  // namespace models

namespace detail::weights {

/// One rank's part in one call of `models::sync`.
///
/// A sync goes in steps, each of which ends with a `finished` message going up the tree and another
/// coming down: every rank checks its target, the links may be measured, and the chunks move. A
/// failure anywhere fails the call's group, which stops every rank.
class syncer : immovable {
 public:
  syncer(context& ctx, group& ranks, const models::transfer_options& options)
      : ctx_(&ctx),
        ranks_(&ranks),
        rank_(ranks.rank()),
        options_(&options),
        rates_(rates_of(ranks.topology())) {
    for (int rank = 0; rank < ranks.size(); ++rank) {
      if (rates_[rank_][rank] >= 0) {
        linked_.try_emplace(rank, ranks.peer(rank), concat("rank ", rank));
      }
    }
    choose_neighbours();
  }

  task<models::sync_report> run(fs::path path) {
    const time_point start = clock::now();
    task<> work = parent_ != nullptr ? receive(path) : send(path);
    const std::optional<error> cause = co_await communicator_of(*ranks_).guard(
        std::move(work), &failure_to_report, std::chrono::seconds(5));
    if (cause) throw error(*cause);
    report_.elapsed = clock::now() - start;
    co_return models::sync_report{report_, slowest_.where, slowest_.rank};
  }

 private:
  struct delay {
    stage where = stage::link;
    std::int32_t rank = 0;
    duration::rep time = 0;
  };

  void choose_neighbours() {
    routes_.clear();
    for (const std::vector<int>& parents : relay_trees(rates_)) {
      pipeline::route& way = routes_.emplace_back();
      for (auto& [rank, neighbour] : linked_) {
        if (parents[rank] == rank_) way.downstream.push_back(&neighbour);
        if (parents[rank_] == rank) way.upstream = &neighbour;
      }
    }
    parent_ = routes_[0].upstream;
    children_ = routes_[0].downstream;
  }

  task<> find_the_fast_links() {
    if (!worth_measuring(rates_, most_missing_)) co_return;
    co_await step(measure_links(*ctx_, *ranks_, rates_));
    choose_neighbours();
  }

  task<> send(const fs::path& path) {
    scan_rules rules;
    rules.excluded = exclusions(options_->exclude);
    rules.follow_links = options_->follow_links;
    std::function<listing()> scan = [path, rules] { return scanner::of_path(path, rules); };
    source original = co_await source::open(*ctx_, std::move(scan));
    co_await disk_.run([&original] { warn_of_gaps(original); });
    co_await step(announce(original.list()));
    co_await find_the_fast_links();
    pipeline chunks(*ctx_, original.list(), routes_, *options_);
    if (!children_.empty()) co_await step(send_all(chunks, original));
    report_ = chunks.report();
    report_.path = original.list().hub_id.empty() ? path : original.folder().parent_path();
  }

  static void warn_of_gaps(const source& original) {
    const manifest& list = original.list();
    warn_of_missing_shards(original.folder(), list);
    if (list.hub_id.empty() || list.find("refs/main") != nullptr) return;
    log(log_level::warn, "the cached ", quote(list.hub_id),
        " has no refs/main, so it loads offline only when a revision is named");
  }

  task<> send_all(pipeline& chunks, source& original) {
    co_await chunks.send(original);
    co_await original.check_unchanged();
    update_bottleneck(chunks);
  }

  task<> receive(const fs::path& path) {
    list_ = co_await parent_->receive_message(message_kind::list, read_list);
    co_await step(prepare(path));
    co_await find_the_fast_links();
    pipeline chunks(*ctx_, list_, routes_, *options_);
    co_await step(receive_all(chunks));
    report_ = chunks.report();
    report_.path = copy_->path();
  }

  fs::path place(const fs::path& path) const {
    if (list_.hub_id.empty() || path.empty()) return path;
    const fs::path hub = path == list_.hub_id ? hugging_face::cache_folder() : path;
    return hub / hugging_face::folder_of(list_.hub_id);
  }

  task<> prepare(const fs::path& path) {
    co_await announce(list_);
    co_await disk_.run([&] { copy_.emplace(*ctx_, list_, place(path), options_->follow_links); });
    most_missing_ = std::max(most_missing_, copy_->bytes_missing());
  }

  task<> receive_all(pipeline& chunks) {
    co_await chunks.receive(*copy_);
    co_await disk_.run([this] { copy_->sync_names(); });
    update_bottleneck(chunks);
  }

  task<> announce(const manifest& list) {
    const record_writer fields = list_message(list);
    for (peer* child : children_) co_await child->send_message(fields);
  }

  /// Ends when `work` has ended on every rank.
  task<> step(task<> work) {
    if (parent_) {
      co_await when_all(gather(std::move(work)), receive_finished(*parent_));
    } else {
      co_await gather(std::move(work));
    }
    for (peer* child : children_) co_await send_finished(*child);
  }

  task<> gather(task<> work) {
    std::vector<task<>> all;
    all.push_back(std::move(work));
    for (peer* child : children_) all.push_back(receive_finished(*child));
    co_await when_all(std::move(all));
    if (parent_) co_await send_finished(*parent_);
  }

  task<> send_finished(peer& neighbour) {
    record_writer fields = start_message(message_kind::finished);
    fields.put(most_missing_).put(slowest_.where).put(slowest_.rank).put(slowest_.time);
    co_await neighbour.send_message(fields);
  }

  task<> receive_finished(peer& neighbour) {
    return neighbour.receive_message(message_kind::finished, [this](record_reader& in) {
      most_missing_ = std::max(most_missing_, in.get<std::uint64_t>("bytes missing"));
      update_bottleneck({in.get("stage", stage::rate_limit), in.get<std::int32_t>("rank"),
                         in.get<duration::rep>("time")});
    });
  }

  void update_bottleneck(const delay& other) {
    if (other.time >= slowest_.time) slowest_ = other;
  }

  void update_bottleneck(const pipeline& chunks) {
    for (const stage where : {stage::disk, stage::hash, stage::link, stage::rate_limit}) {
      update_bottleneck({where, rank_, chunks.time_spent(where).count()});
    }
  }

  static error failure_to_report(int rank, std::exception_ptr failure) {
    const std::string self = concat("rank ", rank);
    try {
      std::rethrow_exception(std::move(failure));
    } catch (const error& cause) {
      if (cause.code() != errc::cancelled) return {cause.code(), concat(self, ": ", cause.what())};
    } catch (...) {
      // It came from the user's callback, or memory ran out.
    }
    return {errc::closed, concat(self, " has stopped the sync")};
  }

  context* ctx_;
  group* ranks_;
  int rank_;
  const models::transfer_options* options_;
  rate_table rates_;
  std::map<int, peer> linked_;
  std::vector<pipeline::route> routes_;
  // The first route, which control messages take.
  peer* parent_ = nullptr;
  std::vector<peer*> children_;
  manifest list_;
  std::optional<target> copy_;
  thread_pool disk_{1};
  // The `finished` messages carry these two, so after a step they are those of the whole group.
  std::uint64_t most_missing_ = 0;
  delay slowest_;
  models::transfer_report report_;
};

}  // namespace detail::weights

namespace models {

/// Makes rank 0's file, split GGUF or folder appear at every other rank's `path`. It is a
/// collective, which ends when all the copies are verified and on disk. Only chunks that a rank
/// lacks move, and contents that have several names move once.
///
/// Rank 0's `path` may be `ORG/NAME`, a model in its Hugging Face cache, if no file has that name.
/// A rank that gives the same puts the model in its own cache, and any other `path` is a cache's
/// folder. Only rank 0's `exclude` counts.
///
/// A failure or a cancellation on one rank is thrown on all, with that rank's number. Each file
/// then has either its old contents or its new ones, and what has arrived is kept for the next
/// call.
inline task<sync_report> sync(context& ctx, group& world, std::filesystem::path path,
                              transfer_options options = {}) {
  // A group of its own, so that what a failed call leaves unread cannot reach a later call.
  group ranks = co_await world.split(0);
  detail::weights::syncer call(ctx, ranks, options);
  co_return co_await call.run(std::move(path));
}

}  // namespace models
}  // namespace usbrdma::inline USBRDMA_ABI
