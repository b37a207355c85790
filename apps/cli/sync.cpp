#include <array>
#include <cstdio>
#include <memory>
#include <string>

#include <usbrdma/models/sync.hpp>

#include "commands.hpp"
#include "key_rule.hpp"
#include "transfer_view.hpp"

namespace {

struct sync_arguments {
  std::string path;
  std::uint64_t rate_limit = 0;
  bool no_key = false;
  bool json = false;
};

void print_sync_summary(const ur::models::sync_report& report, int rank) {
  constexpr std::array limits{"the disk of", "hashing on", "the link to", "--limit on"};
  const std::uint64_t moved = rank == 0 ? report.bytes_sent : report.bytes_received;
  const double seconds = report.elapsed.count();
  std::printf("%s: %s %s, %s. %s %s in %s (%s). The limit was %s rank %d.\n",
              cli::printable(report.path.native()).c_str(), std::to_string(report.files).c_str(),
              report.files == 1 ? "file" : "files", cli::format_size(report.bytes).c_str(),
              rank == 0 ? "Sent" : "Received", cli::format_size(moved).c_str(),
              cli::format_seconds(seconds).c_str(),
              cli::format_rate(static_cast<double>(moved) / seconds).c_str(),
              limits.at(static_cast<std::size_t>(report.bottleneck)), report.bottleneck_rank);
}

void print_sync_json(const ur::models::sync_report& report, int rank) {
  constexpr std::array stages{"disk", "hash", "link", "rate_limit"};
  nlohmann::ordered_json fields = cli::to_json(report);
  fields["rank"] = rank;
  fields["bottleneck"] = stages.at(static_cast<std::size_t>(report.bottleneck));
  fields["bottleneck_rank"] = report.bottleneck_rank;
  cli::print_json_line(fields);
}

ur::models::sync_report sync_with_progress(ur::context& ctx, ur::group& world,
                                           const sync_arguments& given) {
  cli::progress_bar bar(/*logged=*/world.rank() == 0 && !given.json);
  ur::models::transfer_options options;
  options.rate_limit = given.rate_limit;
  options.on_progress = [&](std::uint64_t done, std::uint64_t total) { bar.update(done, total); };
  return ctx.run(ur::models::sync(ctx, world, given.path, options));
}

void sync_path(const sync_arguments& given) {
  ur::join_options options;
  options.channel = cli::channel_options();
  options.probe_time = {};  // A sync measures the links itself, if it has much to move.
  if (!ur::is_local(options)) cli::require_key(options.channel, given.no_key);
  ur::context ctx;
  ur::group world = ctx.run(ur::join(ctx, options));
  const int rank = world.rank();
  const ur::models::sync_report report = sync_with_progress(ctx, world, given);
  if (world.size() == 1) {
    std::fputs(
        "usbrdma: this is the only rank, so nothing was copied. See 'usbrdma sync --help'.\n",
        stderr);
  } else if (!given.json) {
    print_sync_summary(report, rank);
  }
  if (given.json) print_sync_json(report, rank);
  // Every copy is on disk, whatever has become of the other ranks since.
  const ur::result<> closed = ctx.run(ur::attempt(world.close()));
  if (!closed) std::fprintf(stderr, "usbrdma: %s\n", cli::printable(closed.error().what()).c_str());
}

}  // namespace

void cli::add_sync_command(CLI::App& app) {
  const auto given = std::make_shared<sync_arguments>();
  CLI::App& command = *app.add_subcommand("sync", "Copy rank 0's model to every other rank");
  command.footer(
      "Run it on every rank: under mpirun, srun, torchrun or mlx.launch, or with USBRDMA_RANK,\n"
      "USBRDMA_SIZE and USBRDMA_COORDINATOR=HOST:PORT. A rerun moves only what is missing or "
      "differs.");
  command.add_option("PATH", given->path, "On rank 0 a file or folder; elsewhere, where it goes")
      ->type_name("")
      ->required();
  add_limit_option(command, given->rate_limit);
  command.add_flag("--json", given->json, "Print the summary as one line of JSON");
  add_no_key_flag(command, given->no_key);
  command.callback([given] { sync_path(*given); });
}
