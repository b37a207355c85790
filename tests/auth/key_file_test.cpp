#include <sys/resource.h>

#include "auth/key_folder.hpp"
#include "support/process.hpp"

namespace {

const std::string some_digits(64, 'a');

ur::authenticator::proof proof_of(const std::string& path, std::string_view text = "transcript") {
  return ur::auth::load_key(path)->sign(std::as_bytes(std::span(text)));
}

void refuses_to_load(const std::string& path, ur::errc code, std::string_view words) {
  test::throws([&] { return ur::auth::load_key(path); }, code, words);
}

}  // namespace

TEST_CASE("a new key is random, versioned, and closed to other users") {
  const test::key_folder keys;
  const std::string path = keys.generate("one");
  keys.generate("two");
  CHECK(keys.read("one").starts_with("usbrdma-key-v1 "));
  CHECK(keys.read("one").size() == 80);
  CHECK(keys.read("one") != keys.read("two"));
  CHECK(std::filesystem::status(path).permissions() == std::filesystem::perms(0600));
}

TEST_CASE("a proof is the HMAC-SHA-512-256 of RFC 4231") {
  const test::key_folder keys;
  // Test case 2. HMAC pads a short key with zeros.
  const std::string path = keys.write("jefe", "usbrdma-key-v1 4a656665" + std::string(56, '0'));
  const ur::authenticator::proof proof = proof_of(path, "what do ya want for nothing?");
  std::array<char, 65> digits{};
  ::sodium_bin2hex(digits.data(), digits.size(),
                   reinterpret_cast<const unsigned char*>(proof.data()), proof.size());
  CHECK(std::string(digits.data()) ==
        "164b7a7bfcf819e2e395fbe73b56e0a387bd64222e831fd610270cd7ea250554");
}

TEST_CASE("a proof holds only for its key and its transcript") {
  const test::key_folder keys;
  const auto key = ur::auth::load_key(keys.generate("one"));
  const auto other = ur::auth::load_key(keys.generate("two"));
  std::array<std::byte, 40> transcript{};
  ur::authenticator::proof proof = key->sign(transcript);
  CHECK(key->verify(transcript, proof));
  CHECK_FALSE(other->verify(transcript, proof));
  CHECK_FALSE(key->verify(std::span(transcript).first(39), proof));
  proof.back() ^= std::byte{1};
  CHECK_FALSE(key->verify(transcript, proof));
}

TEST_CASE("making a key never replaces a file or follows a link") {
  const test::key_folder keys;
  const std::string path = keys.write("precious", "contents");
  test::throws([&] { ur::auth::generate_key(path); }, std::errc::file_exists, path);
  CHECK(keys.read("precious") == "contents");

  std::filesystem::create_symlink(keys.path("elsewhere"), keys.path("link"));
  test::throws([&] { keys.generate("link"); }, std::errc::file_exists);
  CHECK_FALSE(std::filesystem::exists(keys.path("elsewhere")));
}

TEST_CASE("a key that cannot be written whole leaves no file") {
  const test::key_folder keys;
  test::child_process child([&] {
    const rlimit half_a_key{.rlim_cur = 40, .rlim_max = 40};
    if (::setrlimit(RLIMIT_FSIZE, &half_a_key) != 0) return;
    ::close(STDERR_FILENO);
    keys.generate("key");
  });
  CHECK(child.wait() == 1);
  CHECK_FALSE(std::filesystem::exists(keys.path("key")));
}

TEST_CASE("a key survives a change of line ending") {
  const test::key_folder keys;
  const auto proof = proof_of(keys.write("unix", "usbrdma-key-v1 " + some_digits + "\n"));
  CHECK(proof_of(keys.write("dos", "usbrdma-key-v1 " + some_digits + "\r\n")) == proof);
  CHECK(proof_of(keys.write("none", "usbrdma-key-v1 " + some_digits)) == proof);
}

TEST_CASE("each kind of bad key file is refused by name") {
  const test::key_folder keys;
  const auto invalid = ur::errc::invalid_argument;
  refuses_to_load(keys.write("empty", ""), invalid, "not a usbrdma key");
  refuses_to_load(keys.write("bare", some_digits), invalid, "not a usbrdma key");
  refuses_to_load(keys.write("newer", "usbrdma-key-v12 " + some_digits), ur::errc::version_mismatch,
                  "version");
  for (const std::string& digits : {some_digits.substr(2), some_digits + "aa",
                                    some_digits.substr(1) + "g", std::string(100'000, 'a')}) {
    refuses_to_load(keys.write("damaged", "usbrdma-key-v1 " + digits), invalid, "damaged");
  }

  const std::string open = keys.generate("open");
  REQUIRE(::chmod(open.c_str(), 0644) == 0);
  refuses_to_load(open, invalid, "chmod 600");

  REQUIRE(::mkfifo(keys.path("fifo").c_str(), 0600) == 0);
  refuses_to_load(keys.path("fifo"), invalid, "not a regular file");
  refuses_to_load(keys.path("."), invalid, "not a regular file");
  test::throws([&] { return ur::auth::load_key(keys.path("absent")); },
               std::errc::no_such_file_or_directory, "absent");
}

TEST_CASE("USBRDMA_KEY_FILE gives a key, and when empty does not turn the check off") {
  const test::key_folder keys;
  {
    const test::scoped_variable variable("USBRDMA_KEY_FILE", keys.generate("key"));
    CHECK(ur::auth::key_from_environment() != nullptr);
  }
  const test::scoped_variable variable("USBRDMA_KEY_FILE", "");
  test::throws(ur::auth::key_from_environment, std::errc::no_such_file_or_directory,
               "USBRDMA_KEY_FILE");
  REQUIRE(::unsetenv("USBRDMA_KEY_FILE") == 0);
  CHECK(ur::auth::key_from_environment() == nullptr);
}

TEST_CASE("the default key lies in XDG_CONFIG_HOME if that is absolute, and else in the home") {
  const auto path_with = [](const char* config, const char* home) {
    const test::scoped_variable first("XDG_CONFIG_HOME", config);
    const test::scoped_variable second("HOME", home);
    return ur::auth::default_key_path();
  };
  CHECK(path_with("/config", "/home/a") == "/config/usbrdma/key");
  CHECK(path_with("config", "/home/a") == "/home/a/.config/usbrdma/key");
  CHECK(path_with("", "/home/a") == "/home/a/.config/usbrdma/key");
  if (const passwd* user = ::getpwuid(::geteuid())) {
    const std::string home = user->pw_dir;
    CHECK(path_with("", "") == home + "/.config/usbrdma/key");
  }
}

TEST_CASE("only find_key takes the default key, and the variable wins") {
  const test::key_folder keys;
  const test::scoped_variable config("XDG_CONFIG_HOME", keys.path(""));
  const auto found = [] { return ur::auth::find_key()->sign({}); };
  CHECK(ur::auth::find_key() == nullptr);
  std::filesystem::create_directory(keys.path("usbrdma"));
  CHECK(ur::auth::find_key() == nullptr);

  const std::string path = keys.generate("usbrdma/key");
  CHECK(found() == proof_of(path, ""));
  CHECK(ur::auth::key_from_environment() == nullptr);
  const test::scoped_variable variable("USBRDMA_KEY_FILE", keys.generate("other"));
  CHECK(found() == proof_of(keys.path("other"), ""));
}

TEST_CASE("a broken link to the default key or its folder does not turn the check off") {
  for (const std::filesystem::path link : {"usbrdma/key", "usbrdma"}) {
    const test::key_folder keys;
    const test::scoped_variable config("XDG_CONFIG_HOME", keys.path(""));
    std::filesystem::create_directories(keys.path(link.parent_path()));
    std::filesystem::create_symlink("unmounted", keys.path(link));
    test::throws(ur::auth::find_key, std::errc::no_such_file_or_directory, "usbrdma/key");
  }
}
