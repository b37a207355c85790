#pragma once

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

#include <usbrdma/auth/shared_key.hpp>

#include "support/test.hpp"

namespace test {

/// A temporary folder for key files.
class key_folder {
 public:
  key_folder() { REQUIRE(::mkdtemp(root_.data()) != nullptr); }
  key_folder(const key_folder&) = delete;
  key_folder& operator=(const key_folder&) = delete;
  ~key_folder() { std::filesystem::remove_all(root_); }

  std::string path(const std::string& name) const { return root_ + "/" + name; }

  std::string generate(const std::string& name) const {
    ur::auth::generate_key(path(name));
    return path(name);
  }

  std::string write(const std::string& name, const std::string& text) const {
    std::ofstream(path(name)) << text;
    REQUIRE(::chmod(path(name).c_str(), 0600) == 0);
    return path(name);
  }

  std::string read(const std::string& name) const {
    std::ifstream file(path(name));
    return {std::istreambuf_iterator<char>(file), {}};
  }

 private:
  std::string root_ = std::filesystem::temp_directory_path() / "usbrdma-keys-XXXXXX";
};

}  // namespace test
