#include "models/folders.hpp"

namespace {

using test::mib;
namespace fs = std::filesystem;
namespace weights = ur::detail::weights;

ur::task<std::string> fetch_range(ur::models::served_model& model, std::string file,
                                  std::uint64_t offset, std::size_t size) {
  std::string text(size, '?');
  co_await model.read(file, offset, text);
  co_return text;
}

ur::task<> check_still_serves(ur::context& ctx, test::local_store& store) {
  test::put_file(store / "good", "weights");
  ur::models::served_model model = co_await ur::models::open(ctx, store.address(), "good");
  const std::string text = co_await fetch_range(model, "good", 0, 7);
  CHECK(text == "weights");
  co_await model.close();
}

/// Sends `message` in place of the library's `open` message, and expects the store's refusal.
ur::task<> check_message_refused(ur::context& ctx, test::local_store& store,
                                 const ur::detail::record_writer& message, ur::errc code,
                                 const char* words) {
  ur::channel wire = co_await ur::connect(ctx, store.address());
  weights::peer server(wire, "the store");
  co_await server.send_message(message);
  co_await test::fails(server.receive_message(weights::message_kind::list), code, words);
}

/// A store of one 100-byte file, that answers its first request with `hashed` and sends `sent`.
ur::task<> faulty_store(ur::listener& listening, std::string file, std::string hashed,
                        std::string sent) {
  ur::channel wire = co_await listening.accept();
  weights::peer client(wire, "the client");
  co_await client.receive_message(weights::message_kind::open);
  ur::detail::record_writer list = weights::start_message(weights::message_kind::list);
  weights::manifest{"", {{file, {}, 100}}}.write(list);
  co_await client.send_message(list);
  const auto request =
      co_await ur::attempt(wire.recv_value<weights::chunk_request>(weights::store_tag));
  if (!request) co_return;
  const ur::tag tag = weights::tag_of(request.value().extent);
  co_await wire.send_value(weights::digest_of(hashed), tag);
  co_await wire.send(sent, tag);
  static_cast<void>(co_await ur::attempt(wire.close()));
}

}  // namespace

STORE_TEST("any range of a served file arrives in the caller's memory") {
  const std::string contents = test::noise(5 * mib + 123);
  test::put_file(store / "m/sub/w.safetensors", contents);
  test::put_file(store / "m/empty", "");
  ur::models::served_model model = co_await ur::models::open(ctx, store.address(), "./m/");
  REQUIRE(model.files().size() == 2);
  CHECK(model.files()[1].name == "sub/w.safetensors");
  CHECK(model.files()[1].size == contents.size());

  std::vector<std::pair<std::size_t, std::size_t>> ranges{
      {0, contents.size()}, {0, 0}, {contents.size(), 0}, {mib - 1, 2}, {1, mib}, {5 * mib, 123}};
  std::mt19937_64 random(test::seed());
  while (ranges.size() < 20) {
    const std::size_t offset = random() % contents.size();
    ranges.emplace_back(offset, random() % (contents.size() - offset));
  }
  std::vector<ur::task<std::string>> reads;
  reads.reserve(ranges.size());
  for (const auto& [offset, size] : ranges) {
    reads.push_back(fetch_range(model, "sub/w.safetensors", offset, size));
  }
  const std::vector<std::string> texts = co_await ur::when_all(std::move(reads));
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    CHECK((texts[i] == contents.substr(ranges[i].first, ranges[i].second)));
  }

  ur::region<float> tensor = ctx.allocate<float>(300'000);
  co_await model.read("sub/w.safetensors", 8, tensor);
  CHECK(std::memcmp(tensor.data(), &contents[8], tensor.size_bytes()) == 0);
  co_await model.close();
}

STORE_TEST("a range beyond 4 GiB is read from the right place") {
  constexpr std::uint64_t far = 5'000'000'000;
  test::put_file(store / "big", "");
  test::overwrite(store / "big", far, "the end");
  ur::models::served_model model = co_await ur::models::open(ctx, store.address(), "big");
  const std::string text = co_await fetch_range(model, "big", far + 4, 3);
  CHECK(text == "end");
}

STORE_TEST("a wrong file or range fails only that read") {
  test::put_file(store / "w", "weights");
  ur::models::served_model model = co_await ur::models::open(ctx, store.address(), "w");
  co_await test::fails(fetch_range(model, "w", 4, 4), ur::errc::out_of_range, "which has 7");
  co_await test::fails(fetch_range(model, "w", UINT64_MAX, 2), ur::errc::out_of_range);
  co_await test::fails(fetch_range(model, "x", 0, 1), std::errc::no_such_file_or_directory,
                       "\"x\"");
  const std::string text = co_await fetch_range(model, "w", 4, 3);
  CHECK(text == "hts");
}

STORE_TEST("reads of one model never mix two versions of a file") {
  test::put_file(store / "w", test::noise(4 * mib));
  ur::models::served_model model = co_await ur::models::open(ctx, store.address(), "w");
  co_await fetch_range(model, "w", 0, mib);
  test::put_file(store / "w", test::noise(4 * mib + 1, 2));
  co_await test::fails(fetch_range(model, "w", mib, 3 * mib), ur::errc::source_changed,
                       "/w\" changed");
  co_await test::fails(fetch_range(model, "w", 0, 1), ur::errc::source_changed);
}

STORE_TEST("a cancelled read closes its model, and the store carries on") {
  test::put_file(store / "w", "");
  fs::resize_file(store / "w", 64 * mib);
  ur::models::served_model model = co_await ur::models::open(ctx, store.address(), "w");
  ur::region<std::byte> memory = ctx.allocate<std::byte>(64 * mib);
  co_await test::fails(ur::with_timeout(model.read("w", 0, memory), 0ms), ur::errc::timed_out);
  co_await test::fails(fetch_range(model, "w", 0, 1), ur::errc::closed, "cancelled read");
  co_await check_still_serves(ctx, store);
}

STORE_TEST("no name or link leads a client out of the served folder") {
  test::put_file(here / "private", "not served");
  fs::create_directories(store / "m");
  fs::create_symlink(here / "private", store / "m/file link");
  fs::create_symlink(here.path(), store / "folder link");
  const fs::path climbing = (here / "private").lexically_relative(store / "m" / "..");
  const std::vector<std::string> names{
      "m", "m/file link", "folder link", "folder link/private", climbing, here / "private"};
  for (const std::string& name : names) {
    INFO(name);
    co_await test::fails(ur::models::open(ctx, store.address(), name), ur::errc::access_denied,
                         "outside");
    // The store does not rely on the client's own check.
    ur::detail::record_writer message = weights::start_message(weights::message_kind::open);
    co_await check_message_refused(ctx, store, message.put(name), ur::errc::access_denied,
                                   "outside");
  }
  co_await test::fails(ur::models::open(ctx, store.address(), "absent"),
                       std::errc::no_such_file_or_directory, "absent");
  co_await check_still_serves(ctx, store);
}

STORE_TEST("a store refuses malformed messages by name, and serves others meanwhile") {
  const ur::channel idle = co_await ur::connect(ctx, store.address());
  ur::detail::record_writer newer;
  newer.put(weights::protocol_version + 1);
  co_await check_message_refused(ctx, store, newer, ur::errc::version_mismatch, "version 2");
  const ur::detail::record_writer truncated = weights::start_message(weights::message_kind::open);
  co_await check_message_refused(ctx, store, truncated, ur::errc::protocol_error, "cut short");
  const ur::detail::record_writer early = weights::start_message(weights::message_kind::finished);
  co_await check_message_refused(ctx, store, early, ur::errc::protocol_error, "out of turn");

  ur::channel wire = co_await ur::connect(ctx, store.address());
  weights::peer server(wire, "the store");
  const std::vector<std::byte> oversized(mib);
  static_cast<void>(co_await ur::attempt(wire.send(oversized, weights::control_tag)));
  co_await test::fails(server.receive_message(weights::message_kind::list),
                       ur::errc::protocol_error, "oversized");
  co_await check_still_serves(ctx, store);
}

ASYNC_TEST("the error code in a store's failure message is checked") {
  ur::listener listening = ur::listen(ctx, "127.0.0.1:0");
  const std::vector<std::string> addresses = listening.addresses();
  auto ends = co_await ur::when_all(ur::connect(ctx, addresses), listening.accept());
  weights::peer server(std::get<0>(ends), "the store");
  weights::peer client(std::get<1>(ends), "the client");
  co_await client.send_failure(static_cast<ur::errc>(200), "unknown");
  co_await test::fails(server.receive_message(weights::message_kind::list),
                       ur::errc::protocol_error, "unknown");
  co_await client.send_failure(ur::errc::cancelled, "stopped");
  co_await test::fails(server.receive_message(weights::message_kind::list), ur::errc::peer_lost,
                       "stopped");
}

STORE_TEST("a store refuses chunks that are out of range") {
  test::put_file(store / "w", test::noise(3 * mib));
  const std::vector<weights::chunk> extents{{0, 0, 1, 1},
                                            {0, 3 * mib, 0, 1},
                                            {0, UINT64_MAX, 0, 2},
                                            {0, 0, 0, mib + 1},
                                            {0, mib - 1, 0, 2}};
  for (const weights::chunk extent : extents) {
    const ur::channel_options options;
    const weights::open_request wanted("w");
    const auto client = co_await weights::store_client::open(ctx, store.address(), wanted, options);
    const weights::chunk_request request{extent};
    co_await client->store().wire().send_value(request, weights::store_tag);
    co_await test::fails(client->store().receive_message(weights::message_kind::finished),
                         ur::errc::out_of_range);
  }
  co_await check_still_serves(ctx, store);
}

ASYNC_TEST("a client takes no wrong bytes or names from a faulty store") {
  const test::scratch_folder here;
  ur::listener listening = ur::listen(ctx, "127.0.0.1:0");
  const std::string address = listening.addresses().at(0);
  ur::models::pull_options options;
  options.cache = here / "cache";
  options.cache_size = mib;
  const std::string right = test::noise(100);
  const auto pull_fails = [&](ur::errc code, const char* words) {
    return test::fails(ur::models::pull(ctx, address, "m", options), code, words);
  };
  co_await ur::when_all(faulty_store(listening, "w", right, test::noise(100, 2)),
                        pull_fails(ur::errc::corrupt_data, "do not match their hash"));
  co_await ur::when_all(faulty_store(listening, "w", right, right.substr(1)),
                        pull_fails(ur::errc::protocol_error, "truncated"));
  co_await ur::when_all(faulty_store(listening, "../../../w", right, right),
                        pull_fails(ur::errc::protocol_error, "outside the target"));
  CHECK(test::describe(here.path()).find("w:") == std::string::npos);

  const auto read_fails = [&]() -> ur::task<> {
    ur::models::served_model model = co_await ur::models::open(ctx, address, "m");
    co_await test::fails(fetch_range(model, "w", 0, 100), ur::errc::corrupt_data);
  };
  co_await ur::when_all(faulty_store(listening, "w", right, test::noise(100, 2)), read_fails());
}
