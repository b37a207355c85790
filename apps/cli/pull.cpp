#include <array>
#include <cstdio>
#include <memory>
#include <string>

#include <usbrdma/models/pull.hpp>

#include "commands.hpp"
#include "options.hpp"
#include "transfer_view.hpp"

namespace {

struct pull_arguments {
  std::string store;
  std::string name;
  std::string cache;
  ur::models::pull_options options;
  bool unpin = false;
  bool json = false;
};

std::uint64_t parse_cache_size(std::string_view text) {
  const std::uint64_t size = cli::parse_size(text);
  if (size == 0) throw std::invalid_argument("a cache of size 0 could hold nothing");
  return size;
}

ur::models::cached_model pull_with_progress(ur::context& ctx, const pull_arguments& given) {
  cli::progress_bar bar(/*logged=*/!given.json);
  ur::models::pull_options options = given.options;
  options.cache = given.cache;
  options.channel = cli::channel_options();
  options.on_progress = [&](std::uint64_t done, std::uint64_t total) { bar.update(done, total); };
  return ctx.run(ur::models::pull(ctx, given.store, given.name, options));
}

void print_pulled(const ur::models::cached_model& model, const pull_arguments& given) {
  if (!given.json) {
    std::puts(model.path().c_str());
    return;
  }
  constexpr std::array outcomes{"hit", "fetched", "offline"};
  nlohmann::ordered_json report = cli::to_json(model.report());
  report["outcome"] = outcomes.at(static_cast<std::size_t>(model.outcome()));
  cli::print_json_line(report);
}

void pull_model(const pull_arguments& given) {
  if (given.unpin) return ur::models::unpin(given.cache, given.name, given.options.exclude);
  ur::context ctx;
  print_pulled(pull_with_progress(ctx, given), given);
  // The context's end waits for a name lookup that is still running. `main` reports a failed write.
  static_cast<void>(std::fflush(stdout));
}

}  // namespace

void cli::add_pull_command(CLI::App& app) {
  const auto given = std::make_shared<pull_arguments>();
  CLI::App& command =
      *app.add_subcommand("pull", "Bring a served model into a local cache, and print its path");
  command.add_option("STORE", given->store, "Where `usbrdma serve` listens")
      ->type_name("HOST:PORT")
      ->check(address_list())
      ->required();
  command
      .add_option("NAME", given->name, "A name that `usbrdma list STORE` shows, or any served path")
      ->type_name("")
      ->required();
  add_cache_option(command, given->cache);
  command
      .add_option("--cache-size", given->options.cache_size,
                  "What its models may take, as in 500GB. The cache remembers it")
      ->type_name("SIZE")
      ->transform(parsed_by(parse_cache_size));
  CLI::Option* pin = command.add_flag("--pin", given->options.pin, "Never evict this model");
  command.add_flag("--unpin", given->unpin, "Undo --pin, and pull nothing")->excludes(pin);
  command.add_flag("--verify", given->options.verify, "Hash the cached copy, and repair it");
  add_exclude_option(command, given->options);
  add_limit_option(command, given->options.rate_limit);
  command.add_flag("--json", given->json, "Print a report in place of the path");
  command.footer("Example: usbrdma pull store:7480 qwen/q4.gguf --cache-size 800GB");
  command.callback([given] { pull_model(*given); });
}
