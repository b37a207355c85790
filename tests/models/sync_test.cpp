#include "group/cabled_hosts.hpp"
#include "models/folders.hpp"

namespace {

using test::mib;
namespace fs = std::filesystem;

/// Three ranks in one context, whose paths are the folders 0, 1 and 2 until a test changes them.
struct three_ranks {
  explicit three_ranks(ur::context& owner) : ctx(&owner) {}

  ur::task<> succeed() {
    const auto body = [this](ur::group& world) -> ur::task<> {
      const int rank = world.rank();
      reports[rank] = co_await ur::models::sync(*ctx, world, paths[rank], options[rank]);
    };
    co_await test::on_ranks(*ctx, 3, body);
  }

  /// Checks that every rank fails in the same way.
  ur::task<> fail(std::error_condition code, std::string words) {
    const auto body = [&](ur::group& world) -> ur::task<> {
      const int rank = world.rank();
      co_await test::fails(ur::models::sync(*ctx, world, paths[rank], options[rank]), code, words);
    };
    co_await test::on_ranks(*ctx, 3, body);
  }

  ur::task<> fail(ur::errc code, std::string words) {
    return fail(make_error_code(code).default_error_condition(), std::move(words));
  }

  void check_copies() const {
    CHECK(test::describe(paths[1]) == test::describe(paths[0]));
    CHECK(test::describe(paths[2]) == test::describe(paths[0]));
  }

  ur::context* ctx;
  test::scratch_folder here;
  std::array<fs::path, 3> paths{here / "0", here / "1", here / "2"};
  std::array<ur::models::transfer_options, 3> options;
  std::array<ur::models::sync_report, 3> reports;
};

ino_t inode_of(const fs::path& path) {
  struct stat status{};
  REQUIRE(::stat(path.c_str(), &status) == 0);
  return status.st_ino;
}

}  // namespace

ASYNC_TEST("a folder arrives on every rank, whatever its names and sizes") {
  three_ranks ranks(ctx);
  const fs::path source = ranks.paths[0];
  std::uint64_t total = 0;
  for (const std::size_t size : {0UL, 1UL, 4095UL, 4096UL, mib - 1, mib, mib + 1, 35 * mib + 17}) {
    test::put_file(source / "sizes" / std::to_string(size), test::noise(size, size));
    total += size;
  }
  const std::vector<std::string> names{"a b/ü 模型 🦙", "-rf",     "line\nbreak",
                                       "\xff\xfe",      ".hidden", std::string(255, 'n')};
  for (const std::string& name : names) test::put_file(source / name, "x");
  fs::create_directories(source / "empty/folder");
  fs::permissions(source / "-rf", fs::perms::owner_all);
  ranks.paths[2] /= "new/parents/";

  co_await ranks.succeed();
  ranks.check_copies();
  CHECK(::access((ranks.paths[1] / "-rf").c_str(), X_OK) == 0);
  CHECK(ranks.reports[2].files == 14);
  CHECK(ranks.reports[2].bytes_received == total + names.size());
}

ASYNC_TEST("a rerun moves only what is missing or differs, and leaves other files alone") {
  three_ranks ranks(ctx);
  for (const char* name : {"damaged", "long", "missing", "same", "short"}) {
    test::put_file(ranks.paths[0] / name,
                   test::noise(name[0] == 'd' ? 40 * mib : 2 * mib, name[1]));
  }
  co_await ranks.succeed();
  const ino_t untouched = inode_of(ranks.paths[1] / "same");
  test::overwrite(ranks.paths[1] / "damaged", 37 * mib, "rot");
  fs::create_hard_link(ranks.paths[1] / "damaged", ranks.here / "in use");
  test::overwrite(ranks.paths[1] / "long", 2 * mib, "more");
  fs::remove(ranks.paths[2] / "missing");
  fs::resize_file(ranks.paths[2] / "short", mib + 5);
  test::put_file(ranks.paths[2] / "notes", "mine");

  co_await ranks.succeed();
  CHECK(ranks.reports[1].bytes_received == mib);
  CHECK(ranks.reports[2].bytes_received == 3 * mib);
  CHECK(inode_of(ranks.paths[1] / "same") == untouched);
  CHECK(test::contents_of(ranks.here / "in use").substr(37 * mib, 3) == "rot");
  CHECK(test::contents_of(ranks.paths[2] / "notes") == "mine");
  fs::remove(ranks.paths[2] / "notes");
  ranks.check_copies();
}

ASYNC_TEST("a partial file is trusted no further than its hashes") {
  three_ranks ranks(ctx);
  const std::string contents = test::noise(3 * mib + 9);
  const std::string junk = test::noise(mib, 2);
  test::put_file(ranks.paths[0] / "w", contents);
  test::put_file(test::weights::partial_path(ranks.paths[1] / "w"),
                 contents.substr(0, mib) + junk + junk + junk + junk);
  test::put_file(ranks.paths[1] / "w", junk + contents.substr(mib, mib));
  co_await ranks.succeed();
  CHECK(ranks.reports[1].bytes_received == mib + 9);
  ranks.check_copies();
}

ASYNC_TEST("a Hugging Face snapshot arrives as real files") {
  three_ranks ranks(ctx);
  for (const int rank : {0, 2}) {
    const fs::path repository = ranks.paths[rank] / "models--org--name";
    ranks.paths[rank] = repository / "snapshots/1f3a";
    test::put_file(repository / "blobs/9c", rank == 0 ? "weights" : "outdated");
    fs::create_directories(ranks.paths[rank] / "sub");
    fs::create_symlink("../../../blobs/9c", ranks.paths[rank] / "sub/model.safetensors");
  }
  co_await ranks.succeed();
  for (const int rank : {1, 2}) {
    CHECK_FALSE(fs::is_symlink(ranks.paths[rank] / "sub/model.safetensors"));
    CHECK(test::contents_of(ranks.paths[rank] / "sub/model.safetensors") == "weights");
  }
  CHECK(test::contents_of(ranks.paths[2] / "../../blobs/9c") == "outdated");
}

ASYNC_TEST("a link in the target does not come to show another file's new contents") {
  three_ranks ranks(ctx);
  test::put_file(ranks.paths[0] / "previous", "version 1");
  test::put_file(ranks.paths[0] / "w", "version 2");
  test::put_file(ranks.paths[1] / "w", "version 1");
  fs::create_symlink("w", ranks.paths[1] / "previous");
  co_await ranks.succeed();
  ranks.check_copies();

  test::put_file(ranks.paths[0] / "sub/w", "version 3");
  fs::create_symlink(".", ranks.paths[1] / "sub");
  co_await ranks.fail(std::errc::file_exists, "is in the way");
  CHECK(test::contents_of(ranks.paths[1] / "w") == "version 2");
}

ASYNC_TEST("a link to a folder stays where the source has the same one") {
  three_ranks ranks(ctx);
  for (const fs::path& path : ranks.paths) {
    fs::create_directories(path / "v2");
    fs::create_symlink("v2", path / "latest");
  }
  test::put_file(ranks.paths[0] / "v2/w", test::noise(2 * mib));
  co_await ranks.succeed();
  ranks.check_copies();
  CHECK(fs::is_symlink(ranks.paths[1] / "latest"));
}

ASYNC_TEST("contents with several names move once, and the names follow the source") {
  three_ranks ranks(ctx);
  const fs::path source = ranks.paths[0];
  test::put_file(source / "v1/w", test::noise(2 * mib));
  test::put_file(source / "v2", "newer");
  fs::create_hard_link(source / "v1/w", source / "z hard");
  fs::create_symlink("v1/w", source / "current");
  fs::create_symlink(source / "current", source / "a chain");
  fs::create_symlink("v1", source / "folder");
  test::put_file(ranks.paths[2] / "z hard", "outdated");
  co_await ranks.succeed();
  for (const int rank : {1, 2}) {
    const fs::path copy = ranks.paths[rank];
    CHECK(ranks.reports[rank].bytes_received == 2 * mib + 5);
    CHECK(fs::read_symlink(copy / "a chain") == "current");
    CHECK(fs::hard_link_count(copy / "v1/w") == 2);
    for (const char* name : {"a chain", "z hard", "folder/w"}) {
      CHECK(inode_of(copy / name) == inode_of(copy / "v1/w"));
    }
  }

  // One name gets contents of its own, one leads elsewhere, and one keeps what it had.
  fs::remove(source / "folder");
  for (const int rank : {1, 2}) fs::remove_all(ranks.paths[rank] / "folder");
  fs::remove(source / "z hard");
  test::put_file(source / "z hard", "its own");
  fs::remove(source / "current");
  fs::create_symlink("v2", source / "current");
  fs::remove(source / "a chain");
  fs::create_symlink("v1/w", source / "a chain");
  co_await ranks.succeed();
  ranks.check_copies();
  CHECK(ranks.reports[1].bytes_received == 7);
  CHECK(test::contents_of(ranks.paths[1] / "current") == "newer");
  CHECK(inode_of(ranks.paths[1] / "a chain") == inode_of(ranks.paths[1] / "v1/w"));
}

ASYNC_TEST("a file that is replaced keeps its permissions") {
  three_ranks ranks(ctx);
  test::put_file(ranks.paths[0] / "w", "new");
  test::put_file(ranks.paths[1] / "w", "old");
  fs::permissions(ranks.paths[1] / "w", fs::perms::owner_read);
  co_await ranks.succeed();
  ranks.check_copies();
  CHECK((fs::status(ranks.paths[1] / "w").permissions() == fs::perms::owner_read));
}

ASYNC_TEST("a file takes the target's name, or goes into a target folder") {
  three_ranks ranks(ctx);
  test::put_file(ranks.paths[0] /= "w.gguf", "weights");
  fs::create_directories(ranks.paths[2]);
  co_await ranks.succeed();
  CHECK(test::contents_of(ranks.paths[1]) == "weights");
  CHECK(ranks.reports[2].path == ranks.paths[2] / "w.gguf");
  CHECK(test::contents_of(ranks.reports[2].path) == "weights");
}

ASYNC_TEST("one shard of a split GGUF brings all of them, and nothing else") {
  three_ranks ranks(ctx);
  const fs::path source = ranks.paths[0];
  test::put_file(source / "m-00002-of-00002.gguf", "two");
  test::put_file(source / "other.gguf", "other");
  ranks.paths[0] /= "m-00002-of-00002.gguf";
  ranks.paths[1] /= "n-00002-of-00002.gguf";
  co_await ranks.fail(std::errc::no_such_file_or_directory, "m-00001-of-00002.gguf");
  test::put_file(source / "m-00001-of-00002.gguf", "one");
  co_await ranks.fail(ur::errc::invalid_argument, "is one of 2 shards");

  ranks.paths[2] /= "";
  co_await ranks.succeed();
  CHECK(test::contents_of(ranks.here / "1/n-00001-of-00002.gguf") == "one");
  CHECK(test::contents_of(ranks.here / "1/n-00002-of-00002.gguf") == "two");
  fs::remove(source / "other.gguf");
  CHECK(test::describe(ranks.paths[2]) == test::describe(source));
}

ASYNC_TEST("ranks that share the source's own path change nothing") {
  three_ranks ranks(ctx);
  test::put_file(ranks.paths[0] / "w", test::noise(2 * mib));
  test::put_file(ranks.paths[0] / "sub/w", "weights");
  fs::create_symlink("w", ranks.paths[0] / "file link");
  fs::create_symlink("sub/", ranks.paths[0] / "folder link");
  const ino_t before = inode_of(ranks.paths[0] / "w");
  ranks.paths.fill(ranks.here / "0");
  co_await ranks.succeed();
  CHECK(ranks.reports[0].bytes_sent == 0);
  CHECK(inode_of(ranks.paths[0] / "w") == before);
}

ASYNC_TEST("a bad source is named on every rank, and no target is made") {
  three_ranks ranks(ctx);
  co_await ranks.fail(std::errc::no_such_file_or_directory, "cannot read");
  const fs::path odd = ranks.paths[0] / "odd";
  test::put_file(ranks.paths[0] / "good", "weights");
  test::put_file(ranks.here / "private", "not part of it");
  fs::create_symlink("nowhere", odd);
  co_await ranks.fail(std::errc::no_such_file_or_directory, "dangling link");
  fs::remove(odd);
  fs::create_symlink("../private", odd);
  co_await ranks.fail(ur::errc::access_denied, "leads outside");
  fs::remove(odd);
  fs::create_symlink(".", odd);
  co_await ranks.fail(std::errc::too_many_symbolic_link_levels, "odd");
  fs::remove(odd);
  REQUIRE(::mkfifo(odd.c_str(), 0600) == 0);
  co_await ranks.fail(ur::errc::not_supported, "not an ordinary file");
  CHECK_FALSE(fs::exists(ranks.paths[1]));
}

ASYNC_TEST("a bad target is named on every rank, before any file is written") {
  three_ranks ranks(ctx);
  test::put_file(ranks.paths[0] / "a", "first");
  test::put_file(ranks.paths[0] / "sub/w", "weights");
  const fs::path outside = ranks.here / "outside";
  test::put_file(outside / "w", "precious");
  const fs::path sub = ranks.paths[2] / "sub";

  test::put_file(sub, "a file");
  co_await ranks.fail(std::errc::file_exists, "is in the way");
  fs::remove(sub);
  fs::create_symlink(outside, sub);
  co_await ranks.fail(ur::errc::access_denied, "leads outside");
  fs::remove(sub);
  fs::create_directory(sub);
  fs::create_symlink(outside / "w", sub / "w");
  co_await ranks.fail(ur::errc::access_denied, "leads outside");
  CHECK_FALSE(fs::exists(ranks.paths[1] / "a"));

  fs::remove(sub / "w");
  fs::create_hard_link(outside / "w", test::weights::partial_path(sub / "w"));
  co_await ranks.fail(ur::errc::access_denied, "not a file that a transfer left");
  CHECK(test::contents_of(outside / "w") == "precious");
}

ASYNC_TEST("a source that changes during the copy is named on every rank") {
  three_ranks ranks(ctx);
  const fs::path file = ranks.paths[0] / "w";
  test::put_file(file, "");
  fs::resize_file(file, 40 * mib);
  fs::last_write_time(file, fs::last_write_time(file) - 1h);
  test::put_file(ranks.paths[1] / "w", "the old one");
  ranks.options[0].on_progress = [&](std::uint64_t done, std::uint64_t) {
    if (done == mib) test::overwrite(file, 0, "new");
  };
  co_await ranks.fail(ur::errc::source_changed, "/w\" changed during the copy");
  CHECK(test::contents_of(ranks.paths[1] / "w") == "the old one");
  CHECK_FALSE(fs::exists(ranks.paths[2] / "w"));

  ranks.options[0].on_progress = [&](std::uint64_t done, std::uint64_t) {
    if (done == mib) test::put_file(ranks.paths[0] / "late", "");
  };
  co_await ranks.fail(ur::errc::source_changed, "/late\" changed during the copy");
}

ASYNC_TEST("two ranks cannot write one target") {
  three_ranks ranks(ctx);
  test::put_file(ranks.paths[0] / "w", test::noise(3 * mib));
  ranks.paths[2] = ranks.paths[1];
  ranks.options[0].rate_limit = 1000;  // So that neither can finish first.
  co_await ranks.fail(std::errc::device_or_resource_busy, "another transfer is writing");
}

ASYNC_TEST("a rank that is stopped tells the others, and the group can sync again") {
  three_ranks ranks(ctx);
  test::put_file(ranks.paths[0] / "w", test::noise(8 * mib));
  std::stop_source stop;
  ranks.options[2].rate_limit = 1000;
  ranks.options[2].on_progress = [&](std::uint64_t, std::uint64_t) { stop.request_stop(); };
  const auto body = [&](ur::group& world) -> ur::task<> {
    const int rank = world.rank();
    auto first = ur::models::sync(ctx, world, ranks.paths[rank], ranks.options[rank]);
    if (rank == 2) {
      co_await test::fails(ur::with_stop_token(std::move(first), stop.get_token()),
                           ur::errc::cancelled);
    } else {
      co_await test::fails(std::move(first), ur::errc::closed, "rank 2 has stopped");
    }
    if (rank == 0) test::put_file(ranks.paths[0] / "w", test::noise(8 * mib, 2));
    co_await ur::models::sync(ctx, world, ranks.paths[rank]);
  };
  co_await test::on_ranks(ctx, 3, body);
  ranks.check_copies();
}

ASYNC_TEST("a rank that gives up before a long list reaches it leaves nobody waiting") {
  three_ranks ranks(ctx);
  for (int i = 0; i < 300; ++i) {
    test::put_file(ranks.paths[0] / (std::string(200, 'n') + std::to_string(i)), "");
  }
  const auto body = [&](ur::group& world) -> ur::task<> {
    const int rank = world.rank();
    if (rank == 2) {
      ur::group team = co_await world.split(0);
      // Which of the two offers the list depends on the rates that were measured.
      co_await ur::when_any(team.peer(0).probe(), team.peer(1).probe());
      ur::detail::communicator_of(team).fail({{ur::errc::closed, "rank 2 has stopped"}, 2});
      co_await world.barrier();
    } else {
      co_await test::fails(ur::models::sync(ctx, world, ranks.paths[rank]), ur::errc::closed,
                           "rank 2 has stopped");
      co_await world.barrier();
    }
  };
  co_await test::on_ranks(ctx, 3, body);
}

ASYNC_TEST("a rate limit holds on a sender and on a receiver") {
  three_ranks ranks(ctx);
  for (const int rank : {0, 2}) {
    test::put_file(ranks.paths[0] / "w", test::noise(5 * mib, rank));
    ranks.options[rank].rate_limit = 10 * mib;
    co_await ranks.succeed();
    CHECK(ranks.reports[0].elapsed.count() >= 0.4);
    ranks.options[rank].rate_limit = 0;
  }
}

TEST_CASE("a sync survives a cable of a ring that is pulled or muted") {
  const std::uint64_t seed = test::seed();
  const bool is_thorough = std::getenv("USBRDMA_TEST_RUNS") != nullptr;
  for (std::uint64_t run = 0; run < (is_thorough ? 12 : 1); ++run) {
    const auto size = static_cast<int>(3 + ((seed + run) / 2 % 6));
    test::cabled_hosts bed;
    if (!bed.make({"ring", std::to_string(size)})) return;
    const test::scratch_folder here;
    test::put_file(here / "0/weights", test::noise(6 * mib));
    const auto work = [&here](ur::group& world, const test::rank_process& self) -> ur::task<> {
      ur::models::transfer_options options;
      bool has_begun = false;
      options.on_progress = [&](std::uint64_t, std::uint64_t) {
        // Rank 1 waits here for the fault, which strikes one of its two cables.
        if (world.rank() != 1 || std::exchange(has_begun, true)) return;
        self.report("begun");
        self.order();
      };
      const fs::path path = here / std::to_string(world.rank());
      co_await ur::models::sync(ur::detail::context_of(world), world, path, options);
    };
    bed.start_along(size, work, [](ur::join_options& options) { options.probe_time = 0ms; });
    REQUIRE(bed.ranks[1]->next_report() == "begun");
    bed.change({(seed + run) % 2 == 0 ? "pull" : "mute", std::to_string(seed / 12 % 2)});
    bed.ranks[1]->give("go on");
    bed.expect("done");
    for (int rank = 1; rank < size; ++rank)
      CHECK(test::describe(here / std::to_string(rank)) == test::describe(here / "0"));
  }
}
