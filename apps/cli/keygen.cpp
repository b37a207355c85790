#include <sys/stat.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <string>

#include <usbrdma/auth/shared_key.hpp>

#include "commands.hpp"

namespace {

void write_named_key(const std::string& path) {
  usbrdma::auth::generate_key(path);
  std::printf("Wrote %s. Copy it to every machine, and set USBRDMA_KEY_FILE to its path.\n",
              cli::printable(path).c_str());
}

void write_default_key() {
  const std::filesystem::path path = usbrdma::auth::default_key_path();
  if (path.empty()) {
    throw std::runtime_error("this user has no home for the key: set HOME, or name a file");
  }
  ::umask(S_IRWXG | S_IRWXO);
  std::error_code failure;
  std::filesystem::create_directories(path.parent_path(), failure);
  if (failure) throw std::system_error(failure, "cannot make " + path.parent_path().string());
  usbrdma::auth::generate_key(path);
  std::printf("Wrote %s. Copy it to ~/.config/usbrdma/key on every machine, with `scp -p`.\n",
              cli::printable(path.native()).c_str());
  if (std::getenv("USBRDMA_KEY_FILE") != nullptr) {
    std::fputs("usbrdma: the new key is not used while USBRDMA_KEY_FILE is set\n", stderr);
  }
}

}  // namespace

void cli::add_keygen_command(CLI::App& app) {
  auto path = std::make_shared<std::string>();
  CLI::App* command = app.add_subcommand("keygen", "Make a key that keeps strangers out");
  const CLI::Option* file =
      command->add_option("FILE", *path, "Where to write it (default ~/.config/usbrdma/key)")
          ->type_name("");
  command->footer(
      "Copy the file to every machine. The tool, the NCCL plugin and Python find the default one\n"
      "by themselves, and any other through USBRDMA_KEY_FILE. An existing file is never replaced.\n"
      "The key decides who may connect. Traffic is not encrypted.");
  command->callback([path, file] {
    if (file->count() == 0) return write_default_key();
    write_named_key(*path);
  });
}
