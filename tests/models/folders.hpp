#pragma once

#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>

#include <usbrdma/models/models.hpp>

#include "support/test.hpp"

namespace test {

namespace fs = std::filesystem;
namespace weights = ur::detail::weights;

inline constexpr std::size_t mib = 1 << 20;

/// A temporary folder, on a real disk so that O_DIRECT and the page cache behave as they do in use.
class scratch_folder {
 public:
  scratch_folder() {
    std::string name = "/var/tmp/usbrdma-models-XXXXXX";
    REQUIRE(::mkdtemp(name.data()) != nullptr);
    path_ = fs::canonical(name);
  }

  scratch_folder(const scratch_folder&) = delete;
  scratch_folder& operator=(const scratch_folder&) = delete;
  ~scratch_folder() { fs::remove_all(path_); }

  fs::path operator/(const fs::path& name) const { return path_ / name; }
  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

/// Bytes that differ with `salt`, and from one place to the next.
inline std::string noise(std::size_t size, std::uint64_t salt = 1) {
  std::vector<std::uint64_t> words(size / 8 + 1);
  std::uint64_t state = salt;
  for (std::uint64_t& word : words) {
    word = state = state * 6364136223846793005 + 1442695040888963407;
  }
  return {reinterpret_cast<const char*>(words.data()), size};
}

inline void put_file(const fs::path& path, const std::string& contents) {
  fs::create_directories(path.parent_path());
  REQUIRE((std::ofstream(path, std::ios::binary) << contents).flush());
}

inline void overwrite(const fs::path& path, std::uint64_t offset, const std::string& contents) {
  std::fstream file(path, std::ios::binary | std::ios::in | std::ios::out);
  REQUIRE((file.seekp(static_cast<std::streamoff>(offset)) << contents).flush());
}

inline std::string contents_of(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

/// A line for everything in a folder, hidden files included, that tells apart any two contents.
inline std::string describe(const fs::path& folder) {
  std::map<std::string, std::string> items;
  for (const fs::directory_entry& item : fs::recursive_directory_iterator(folder)) {
    std::string& what = items[item.path().lexically_relative(folder)];
    if (item.is_symlink()) {
      what = "a link";
    } else if (item.is_regular_file()) {
      what = std::to_string(std::hash<std::string>()(contents_of(item)));
    }
  }
  std::string text;
  for (const auto& [name, what] : items) text += ur::detail::concat(name, ": ", what, "\n");
  return text;
}

/// A store on loopback, which runs in the test's own context while `during` is awaited.
class local_store {
 public:
  explicit local_store(ur::context& ctx)
      : ctx_(&ctx),
        listener_(ur::listen(ctx, "127.0.0.1:0")),
        address_(listener_.addresses().at(0)) {}

  const std::string& address() const { return address_; }
  fs::path operator/(const fs::path& name) const { return folder_ / name; }
  ur::listener& listening() { return listener_; }

  ur::task<> during(ur::task<> body) {
    co_await ur::when_any(ur::models::serve(*ctx_, listener_, folder_.path()), std::move(body));
  }

 private:
  ur::context* ctx_;
  scratch_folder folder_;
  ur::listener listener_;
  std::string address_;
};

}  // namespace test

/// A test with a running `store`, and a scratch folder `here`.
#define STORE_TEST(name) STORE_TEST_AS(name, DOCTEST_ANONYMOUS(store_test_))
#define STORE_TEST_AS(name, body)                                                        \
  static ur::task<> body(ur::context&, test::local_store&, const test::scratch_folder&); \
  ASYNC_TEST(name) {                                                                     \
    test::local_store store(ctx);                                                        \
    const test::scratch_folder here;                                                     \
    co_await store.during(test::must_assert(body(ctx, store, here)));                    \
  }                                                                                      \
  static ur::task<> body(ur::context& ctx, test::local_store& store,                     \
                         [[maybe_unused]] const test::scratch_folder& here)
