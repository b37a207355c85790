#include <sys/mman.h>

#include "models/folders.hpp"

namespace {

using test::mib;
namespace fs = std::filesystem;
namespace weights = ur::detail::weights;

weights::manifest through_the_wire(const weights::manifest& list) {
  ur::detail::record_writer out;
  list.write(out);
  list.write_extension(out);
  ur::detail::record_reader in(out.data());
  return weights::read_list(in);
}

void check_refused(const weights::manifest& list, const char* words) {
  test::throws([&] { return through_the_wire(list); }, ur::errc::protocol_error, words);
}

std::size_t bytes_in_page_cache(const fs::path& path) {
  const ur::detail::descriptor file = weights::open_path(path, O_RDONLY);
  const std::size_t size = fs::file_size(path);
  const std::size_t page = ur::detail::mapping::page_size();
  void* pages = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, file.get(), 0);
  std::vector<unsigned char> resident((size + page - 1) / page);
  REQUIRE(::mincore(pages, size, resident.data()) == 0);
  REQUIRE(::munmap(pages, size) == 0);
  return page * std::ranges::count_if(resident, [](unsigned char flags) { return flags & 1; });
}

}  // namespace

TEST_CASE("a manifest is refused unless it is a tree of plain names") {
  constexpr auto folder = weights::entry_kind::folder;
  const weights::manifest good{"", {{"a", folder}, {"a b"}, {"a/..b", {}, 5'000'000'000, 7}}};
  CHECK((through_the_wire(good).entries == good.entries));

  for (const char* name :
       {"../x", "/etc/x", "a/../../x", "a//b", "a/", ".", "", ".usbrdma-0.part"}) {
    check_refused({"", {{name}}}, "outside the target folder");
  }
  check_refused({"", {{std::string("a\0b", 3)}}}, "outside the target folder");
  check_refused({"", {{"a"}, {"a"}}}, "repeated");
  check_refused({"", {{"a"}, {"a/b"}}}, "in no folder");
  check_refused({"", {{"a", {}, UINT64_MAX}}}, "file size");
  check_refused({"a", {{"a"}, {"b"}}}, "wrong number of files");
  check_refused({"a", {{"b"}}}, "no part of");
  check_refused({"m-00001-of-00002.gguf", {{"m-00001-of-00002.gguf"}, {"z"}}}, "no part of");
}

TEST_CASE("an alias must lead to a file like itself, and a model's id must be one") {
  const auto alias = [](const char* name, std::uint32_t file, std::uint64_t size = 0) {
    return weights::entry{name, {}, size, 0, weights::alias_of{file}};
  };
  const weights::manifest chain = through_the_wire({"", {alias("a", 1), alias("b", 2), {"c"}}});
  CHECK(chain.depth_of(chain.entries[0]) == 2);
  check_refused({"", {alias("a", 1), alias("b", 0)}}, "loop");
  check_refused({"", {alias("a", 1)}}, "out of range");
  check_refused({"", {alias("a", 1, 5), {"b"}}}, "unlike");
  check_refused({"", {alias("a", 1), {"b", weights::entry_kind::folder}}}, "unlike");
  check_refused({"", {}, "../x"}, "no model's id");
}

TEST_CASE("a pattern matches the end of a name, or all of it") {
  const auto match = [](const char* pattern, const char* name, bool is_folder = false) {
    return weights::exclusions({pattern}).match(name, is_folder);
  };
  CHECK(match("*.bin", "a/b/.c.bin"));
  CHECK(match("b/*", "a/b/c"));
  CHECK(match("/a/b", "a/b"));
  CHECK(match("./a", "a"));
  CHECK(match("b/", "a/b", true));
  CHECK_FALSE(match("b/", "a/b"));
  CHECK_FALSE(match("/b", "a/b"));
  CHECK_FALSE(match("b", "a/ab"));
  CHECK_FALSE(match("a*c", "a/c"));
  test::throws([&] { return match("", "a"); }, ur::errc::invalid_argument, "cannot exclude");
}

TEST_CASE("a safetensors index is read in any layout, and refused when it is cut short") {
  const std::string text = R"({"metadata": {"total_size": 1},)"
                           "\r\n\t"
                           R"("weight_map" : {"a\"}": "one",
      "b":"\u00fc\u6a21\ud83e\udd99\/\u0041", "c": "one"})";
  CHECK((weights::weight_map_reader(text).files() == std::set<std::string>{"one", "ü模🦙/A"}));
  for (std::size_t size = 0; size < text.size(); ++size) {
    test::throws([&] { return weights::weight_map_reader(text.substr(0, size)).files(); },
                 ur::errc::corrupt_data, "weight_map");
  }
}

TEST_CASE("a manifest that is cut short anywhere is refused") {
  ur::detail::record_writer out;
  weights::manifest{"", {{"a", {}, 1}, {"b", {}, 2}}}.write(out);
  for (std::size_t size = 0; size < out.data().size(); ++size) {
    ur::detail::record_reader in(out.data().substr(0, size));
    test::throws([&] { return weights::manifest::read(in); }, ur::errc::protocol_error,
                 "cut short");
  }
}

TEST_CASE("only the exact pattern names a shard") {
  CHECK(weights::shard_name::parse("m-Q4-00002-of-00010.gguf")->sibling(10) ==
        "m-Q4-00010-of-00010.gguf");
  for (const char* name :
       {"m.gguf", "m-00000-of-00002.gguf", "m-00003-of-00002.gguf", "m-00001-to-00002.gguf",
        "m-00001-of-00002.ggml", "m-0000x-of-00002.gguf"}) {
    CHECK_FALSE(weights::shard_name::parse(name).has_value());
  }
}

TEST_CASE("relay trees are chains where they can be, go both ways, and keep off slow links") {
  using trees = std::vector<std::vector<int>>;
  CHECK(weights::relay_trees({{-1}}) == trees{{-1}});
  CHECK(weights::relay_trees({{-1, 9}, {9, -1}}) == trees{{-1, 0}});
  CHECK(weights::relay_trees({{-1, 9, 9}, {9, -1, 9}, {9, 9, -1}}) ==
        trees{{-1, 0, 1}, {-1, 2, 0}});
  // Rank 0 in the middle of a chain, without and with a slow way round.
  CHECK(weights::relay_trees({{-1, 9, 9}, {9, -1, -1}, {9, -1, -1}}) == trees{{-1, 0, 0}});
  CHECK(weights::relay_trees({{-1, 9, 9}, {9, -1, 1}, {9, 1, -1}}) == trees{{-1, 0, 0}});
  // A fast ring 0-2-1-3 on top of a slow switch.
  CHECK(weights::relay_trees({{-1, 1, 9, 9}, {1, -1, 9, 9}, {9, 9, -1, 1}, {9, 9, 1, -1}}) ==
        trees{{-1, 2, 0, 1}, {-1, 3, 1, 0}});
  // A slow link is taken when there is no other, and so is one whose rate is not known.
  CHECK(weights::relay_trees({{-1, 9, -1}, {9, -1, 0}, {-1, 0, -1}}) == trees{{-1, 0, 1}});
}

ASYNC_TEST("a file stays out of the page cache, with O_DIRECT and without") {
  const test::scratch_folder here;
  ur::region<std::byte> buffer = ctx.allocate<std::byte>(mib);
  const std::string contents = test::noise(8 * mib);
  for (const bool direct : {true, false}) {
    INFO(direct);
    const fs::path path = here / std::to_string(direct);
    weights::uncached_file file(ctx, weights::open_path(path, O_RDWR | O_CREAT, 0600), path,
                                direct);
    for (std::size_t offset = 0; offset < contents.size(); offset += mib) {
      std::memcpy(buffer.data(), &contents[offset], mib);
      co_await file.write(buffer, offset, mib);
    }
    CHECK(bytes_in_page_cache(path) < mib);
    for (std::size_t offset = 5; offset < contents.size(); offset += mib) {
      const std::span<std::byte> data = co_await file.read(buffer, offset, mib - 9);
      REQUIRE(data.size() == mib - 9);
      CHECK(std::memcmp(data.data(), &contents[offset], data.size()) == 0);
    }
    CHECK(bytes_in_page_cache(path) < mib);
  }
}
