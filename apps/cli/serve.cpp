#include <cstdio>
#include <memory>
#include <string>

#include <usbrdma/models/serve.hpp>

#include "commands.hpp"
#include "key_rule.hpp"
#include "transfer_view.hpp"

namespace {

struct serve_arguments {
  std::string folder;
  std::string listen;
  ur::models::transfer_options transfer;
  bool no_key = false;
};

void serve_folder(const serve_arguments& given) {
  const ur::channel_options options = cli::channel_options();
  if (!cli::is_loopback(given.listen)) cli::require_key(options, given.no_key);
  ur::context ctx;
  ur::listener door = ur::listen(ctx, given.listen, options);
  for (const std::string& address : door.addresses()) {
    std::printf("serving %s on %s\n", cli::printable(given.folder).c_str(), address.c_str());
  }
  std::fflush(stdout);
  ctx.run(ur::models::serve(ctx, door, given.folder, given.transfer));
}

}  // namespace

void cli::add_serve_command(CLI::App& app) {
  const auto given = std::make_shared<serve_arguments>();
  CLI::App& command = *app.add_subcommand("serve", "Offer a folder of models to `usbrdma pull`");
  command.add_option("DIR", given->folder, "The folder, all of which clients may read")
      ->type_name("")
      ->required()
      ->check(CLI::ExistingDirectory.description(""));
  command.add_option("--listen", given->listen, "Where to listen, such as 0.0.0.0:7480")
      ->type_name("HOST:PORT")
      ->check(address_list())
      ->required();
  add_exclude_option(command, given->transfer);
  add_follow_links_flag(command, given->transfer);
  add_limit_option(command, given->transfer.rate_limit);
  add_no_key_flag(command, given->no_key);
  command.callback([given] { serve_folder(*given); });
}
