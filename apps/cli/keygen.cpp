#include <cstdio>
#include <memory>
#include <string>

#include <usbrdma/auth/shared_key.hpp>

#include "commands.hpp"

void cli::add_keygen_command(CLI::App& app) {
  auto path = std::make_shared<std::string>();
  CLI::App* command = app.add_subcommand("keygen", "Make a key that keeps strangers out");
  command->add_option("FILE", *path, "Where to write it. An existing file is never replaced")
      ->required()
      ->type_name("");
  command->footer(
      "Copy the file to every machine, and set USBRDMA_KEY_FILE to its path there.\n"
      "The key decides who may connect. Traffic is not encrypted.");
  command->callback([path] {
    usbrdma::auth::generate_key(*path);
    std::printf("Wrote %s. Copy it to every machine, and set USBRDMA_KEY_FILE to its path.\n",
                printable(*path).c_str());
  });
}
