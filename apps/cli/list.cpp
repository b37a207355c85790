// `usbrdma list`: the models at a store or in a cache.

#include <cstdio>
#include <memory>
#include <string>

#include <usbrdma/models/list.hpp>

#include "commands.hpp"
#include "options.hpp"
#include "transfer_view.hpp"

namespace {

struct list_arguments {
  std::string store;
  std::string cache;
  bool json = false;
};

nlohmann::ordered_json model_fields(const ur::models::model_info& model) {
  return {{"name", model.name}, {"files", model.files}, {"bytes", model.bytes}};
}

void print_model(const ur::models::model_info& model, const std::string& remarks) {
  std::printf("%9s  %s%s\n", cli::format_size(model.bytes).c_str(),
              cli::printable(model.name).c_str(), cli::printable(remarks).c_str());
}

void list_served_models(const list_arguments& given) {
  ur::context ctx;
  const std::vector<ur::models::model_info> models =
      ctx.run(ur::models::list_store(ctx, given.store, cli::channel_options()));
  nlohmann::ordered_json rows = nlohmann::json::array();
  for (const ur::models::model_info& each : models) {
    rows.push_back(model_fields(each));
    if (!given.json) print_model(each, "");
  }
  if (given.json) cli::print_json_line({{"version", 1}, {"store", given.store}, {"models", rows}});
}

void list_cached_models(const list_arguments& given) {
  const ur::models::cache_info cache = ur::models::list_cache(given.cache);
  nlohmann::ordered_json rows = nlohmann::json::array();
  std::uint64_t used = 0;
  for (const ur::models::cached_model_info& each : cache.models) {
    used += each.bytes;
    rows.push_back(model_fields(each));
    rows.back().update({{"path", each.path.native()},
                        {"store", each.store},
                        {"pinned", each.pinned},
                        {"whole", each.whole}});
    if (given.json) continue;
    print_model(each, "  (from " + each.store + (each.pinned ? ", pinned" : "") +
                          (each.whole ? ")" : ", not whole)"));
  }
  if (given.json) {
    return cli::print_json_line(
        {{"version", 1}, {"cache", cache.path.native()}, {"size", cache.size}, {"models", rows}});
  }
  const std::string limit = cache.size == 0 ? "" : " of " + cli::format_size(cache.size);
  std::printf("%9s%s in %s\n", cli::format_size(used).c_str(), limit.c_str(),
              cli::printable(cache.path.native()).c_str());
}

}  // namespace

void cli::add_list_command(CLI::App& app) {
  const auto given = std::make_shared<list_arguments>();
  CLI::App& command = *app.add_subcommand("list", "Show the models at a store or in the cache");
  CLI::Option* store =
      command.add_option("STORE", given->store, "Where `usbrdma serve` listens. Else the cache")
          ->type_name("HOST:PORT")
          ->check(address_list());
  add_cache_option(command, given->cache)->excludes(store);
  command.add_flag("--json", given->json, "Print one line of JSON");
  command.callback(
      [given] { given->store.empty() ? list_cached_models(*given) : list_served_models(*given); });
}
