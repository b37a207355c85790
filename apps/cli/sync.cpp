#include <array>
#include <climits>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include <usbrdma/models/sync.hpp>

#include "commands.hpp"
#include "key_rule.hpp"
#include "ssh/ranks.hpp"
#include "transfer_view.hpp"

namespace {

struct sync_arguments {
  std::string path;
  ur::models::transfer_options transfer;
  cli::ssh::launch_options launch;
  bool no_key = false;
  bool json = false;
};

/// `host` is empty for this process's own copy.
void print_sync_json(const ur::models::sync_report& report, int rank, const std::string& host) {
  constexpr std::array stages{"disk", "hash", "link", "rate_limit"};
  nlohmann::ordered_json fields = cli::to_json(report);
  fields["rank"] = rank;
  fields["bottleneck"] = stages.at(static_cast<std::size_t>(report.bottleneck));
  fields["bottleneck_rank"] = report.bottleneck_rank;
  if (!host.empty()) fields["host"] = host;
  cli::print_json_line(fields);
}

void print_sync_summary(const ur::models::sync_report& report, int rank,
                        const sync_arguments& given) {
  if (given.json) return print_sync_json(report, rank, "");
  constexpr std::array limits{"the disk of", "hashing on", "the link to", "--limit on"};
  const std::uint64_t moved = rank == 0 ? report.bytes_sent : report.bytes_received;
  const double seconds = report.elapsed.count();
  const auto slowest = static_cast<std::size_t>(report.bottleneck_rank);
  std::string where = cli::format("rank %zu", slowest);
  if (!given.launch.to.empty()) {
    where = slowest == 0 ? "this machine" : given.launch.to.at(slowest - 1).host;
  }
  std::printf("%s: %s %s, %s. %s %s in %s (%s). The limit was %s %s.\n",
              cli::printable(report.path.native()).c_str(), std::to_string(report.files).c_str(),
              report.files == 1 ? "file" : "files", cli::format_size(report.bytes).c_str(),
              rank == 0 ? "Sent" : "Received", cli::format_size(moved).c_str(),
              cli::format_seconds(seconds).c_str(),
              cli::format_rate(static_cast<double>(moved) / seconds).c_str(),
              limits.at(static_cast<std::size_t>(report.bottleneck)), where.c_str());
}

ur::task<ur::group> join_for_sync(ur::context& ctx, ur::join_options options) {
  options.probe_time = {};  // A sync measures the links itself, if it has much to move.
  return ur::join(ctx, options);
}

ur::task<ur::models::sync_report> sync_with_progress(ur::context& ctx, ur::group& world,
                                                     const sync_arguments& given) {
  cli::progress_bar bar(/*logged=*/world.rank() == 0 && !given.json);
  ur::models::transfer_options options = given.transfer;
  options.on_progress = [&](std::uint64_t done, std::uint64_t total) { bar.update(done, total); };
  co_return co_await ur::models::sync(ctx, world, given.path, options);
}

/// Every copy is on disk by now, whatever has become of the other ranks since.
ur::task<> after_sync(ur::task<> rest) {
  const ur::result<> ended = co_await ur::attempt(std::move(rest));
  if (!ended) std::fprintf(stderr, "usbrdma: %s\n", cli::printable(ended.error().what()).c_str());
}

/// `join` takes a coordinator only from a process that was given a rank.
bool has_launcher() {
  ur::join_options options;
  options.coordinator = "localhost:1";
  try {
    return ur::is_local(options);
  } catch (const ur::error&) {
    return false;
  }
}

void sync_under_launcher(const sync_arguments& given) {
  ur::join_options options;
  options.channel = cli::channel_options();
  if (!ur::is_local(options)) cli::require_key(options.channel, given.no_key);
  if (!has_launcher()) {
    throw CLI::ValidationError("give --to HOST, or start sync on every machine with a launcher");
  }
  ur::context ctx;
  ur::group world = ctx.run(join_for_sync(ctx, options));
  const ur::models::sync_report report = ctx.run(sync_with_progress(ctx, world, given));
  if (world.size() == 1) {
    std::fputs("usbrdma: the launcher started only one rank, so nothing was copied\n", stderr);
  }
  if (world.size() > 1 || given.json) print_sync_summary(report, world.rank(), given);
  ctx.run(after_sync(world.close()));
}

/// What each rank of a `--to` run tells rank 0 of its copy.
struct copy_summary {
  std::uint64_t bytes_received = 0;
  std::uint64_t bytes_sent = 0;
  std::array<char, PATH_MAX> path{};
};

/// Prints the copies of `given.launch.to`, which only rank 0 has, and closes the group.
ur::task<> report_copies(ur::group& world, const ur::models::sync_report& own_report,
                         const sync_arguments& given) {
  ur::models::sync_report report = own_report;
  std::vector<copy_summary> own(1);
  own[0].bytes_received = report.bytes_received;
  own[0].bytes_sent = report.bytes_sent;
  report.path.native().copy(own[0].path.data(), PATH_MAX);
  std::vector<copy_summary> all(static_cast<std::size_t>(world.size()));
  co_await world.gather(own, all, 0);
  for (std::size_t rank = 1; rank <= given.launch.to.size(); ++rank) {
    const std::string& host = given.launch.to[rank - 1].host;
    report.bytes_received = all[rank].bytes_received;
    report.bytes_sent = all[rank].bytes_sent;
    report.path = std::string(all[rank].path.begin(), std::ranges::find(all[rank].path, '\0'));
    if (given.json) {
      print_sync_json(report, static_cast<int>(rank), host);
    } else {
      std::printf("%s:%s received %s.\n", host.c_str(),
                  cli::printable(report.path.native()).c_str(),
                  cli::format_size(report.bytes_received).c_str());
    }
  }
  co_await world.close();
}

ur::task<> send_to_hosts(ur::context& ctx, ur::join_options options, const sync_arguments& given) {
  ur::group world = co_await join_for_sync(ctx, options);
  const ur::models::sync_report report = co_await sync_with_progress(ctx, world, given);
  print_sync_summary(report, 0, given);
  co_await after_sync(report_copies(world, report, given));
}

/// The arguments are those that `sync_over_ssh` makes.
ur::task<> receive_on_host(ur::context& ctx, ur::join_options options,
                           std::vector<std::string> arguments) {
  sync_arguments given;
  given.path = arguments.at(0);
  given.transfer.rate_limit = std::stoull(arguments.at(1));
  given.transfer.follow_links = arguments.at(2) == "follow";
  const char* home = std::getenv("HOME");
  if (home != nullptr && (given.path + '/').starts_with("~/")) given.path.replace(0, 1, home);
  ur::group world = co_await join_for_sync(ctx, options);
  const ur::result<ur::models::sync_report> report =
      co_await ur::attempt(ur::models::sync(ctx, world, given.path, given.transfer));
  if (!report) throw CLI::RuntimeError(1);  // Rank 0 prints the same error.
  co_await after_sync(report_copies(world, report.value(), given));
}

/// As with rsync, a folder goes inside `DIR/`, `~` or `.`, unless it ends in a slash itself.
std::string place_on_host(const std::filesystem::path& source, const std::string& typed) {
  const std::filesystem::path name = source.filename();
  std::error_code absent;
  const bool is_named_folder =
      !name.empty() && name != "." && name != ".." && std::filesystem::is_directory(source, absent);
  if (!is_named_folder || !(typed.ends_with('/') || typed == "~" || typed == ".")) return typed;
  return typed / name;
}

void sync_over_ssh(sync_arguments given) {
  // What is no path here may be a Hugging Face model, which keeps its name.
  std::string same_place = given.path;
  if (std::error_code absent; std::filesystem::exists(given.path, absent)) {
    same_place = std::filesystem::absolute(given.path).lexically_normal();
  }
  for (cli::ssh::destination& each : given.launch.to) {
    const std::string place = each.path ? place_on_host(given.path, *each.path) : same_place;
    each.arguments = {place, std::to_string(given.transfer.rate_limit),
                      given.transfer.follow_links ? "follow" : ""};
  }
  cli::ssh::run(given.launch, [&given](ur::context& ctx, const ur::join_options& options) {
    return send_to_hosts(ctx, options, given);
  });
}

}  // namespace

void cli::add_sync_command(CLI::App& app) {
  const auto given = std::make_shared<sync_arguments>();
  CLI::App& command = *app.add_subcommand("sync", "Copy a model to other machines");
  command.footer(
      "Example: usbrdma sync /models/llama --to box-b,box-c\n"
      "Without --to, run it on every rank: under mpirun, srun, torchrun or mlx.launch, or with\n"
      "USBRDMA_RANK, USBRDMA_SIZE and USBRDMA_COORDINATOR=HOST:PORT. Rank 0 is the source, and\n"
      "PATH elsewhere is where the copy goes. A rerun moves only what is missing or differs.");
  command
      .add_option("PATH", given->path, "A file, a folder, or ORG/NAME in the Hugging Face cache")
      ->type_name("")
      ->required();
  ssh::add_options(command, given->launch, ssh::paths::allowed, receive_on_host);
  add_exclude_option(command, given->transfer);
  add_follow_links_flag(command, given->transfer);
  add_limit_option(command, given->transfer.rate_limit);
  command.add_flag("--json", given->json, "Print a line of JSON for each rank");
  add_no_key_flag(command, given->no_key);
  command.callback(
      [given] { given->launch.to.empty() ? sync_under_launcher(*given) : sync_over_ssh(*given); });
}
