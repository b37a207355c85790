// `usbrdma topo`: run on every rank, it shows which port reaches which, and what is wrong.

#include <array>
#include <cstdlib>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "options.hpp"
#include "ssh/ranks.hpp"
#include "topo/survey.hpp"

namespace cli {
namespace {

struct topo_options {
  std::string file;
  topo::shape expect = topo::shape::any;
  std::uint64_t least_rate = 0;
  double seconds = 0.3;
  bool json = false;
  bool dot = false;
  bool dry_run = false;
  ssh::launch_options launch;
};

std::string state_name(const topo::wire& lane) { return std::string(to_string(lane.state)); }

std::string rate_or(const topo::wire& lane, const std::string& otherwise) {
  return lane.slower_rate() > 0 ? format_rate(lane.slower_rate()) : otherwise;
}

void print_document(const nlohmann::ordered_json& document) {
  std::puts(document.dump(2, ' ', false, nlohmann::json::error_handler_t::replace).c_str());
}

void print_plan(const topo::plan& wanted, bool json) {
  nlohmann::ordered_json cables = nlohmann::json::array();
  if (!json) std::printf("%d rank%s\n", wanted.size(), wanted.size() == 1 ? "" : "s");
  for (std::size_t i = 0; i < wanted.hosts.size() && !json; ++i) {
    std::printf("rank %zu is %s\n", i, printable(wanted.hosts[i]).c_str());
  }
  for (std::size_t i = 0; i < wanted.ports.size(); ++i) {
    for (std::size_t j = i + 1; j < wanted.ports.size(); ++j) {
      for (std::size_t k = 0; k < wanted.ports[i][j].size(); ++k) {
        const std::string& near = wanted.ports[i][j][k];
        const std::string& far = wanted.ports[j][i][k];
        cables.push_back({{"from", i}, {"from_port", near}, {"to", j}, {"to_port", far}});
        if (json) continue;
        std::printf("%s of rank %zu should reach %s of rank %zu\n", near.c_str(), i, far.c_str(),
                    j);
      }
    }
  }
  if (!json) return;
  print_document(
      {{"version", 1}, {"size", wanted.size()}, {"hosts", wanted.hosts}, {"cables", cables}});
}

void print_survey_table(const topo::survey& found) {
  const auto name = [&](const topo::end& at) {
    const std::string& host = found.report(at.rank).host;
    return printable(format("%d %s %s", at.rank, host.c_str(), at.port.c_str()));
  };
  int width = 4;
  for (const topo::wire& lane : found.wires) {
    width = std::max<int>({width, int(name(lane.near).size()), int(name(lane.far).size())});
  }
  constexpr const char* row = "%-*s  %-*s  %-5s  %-5s  %11s  %10s%s\n";
  std::printf(row, width, "from", width, "to", "kind", "state", "rate", "round trip", "");
  for (const topo::wire& lane : found.wires) {
    std::printf(row, width, name(lane.near).c_str(), width, name(lane.far).c_str(),
                std::string(to_string(lane.kind)).c_str(), state_name(lane).c_str(),
                rate_or(lane, "-").c_str(),
                lane.round_trip > 0 ? format_seconds(lane.round_trip).c_str() : "-",
                lane.flagged ? "  !" : "");
  }
  std::puts(found.faults.empty() ? "\nno faults" : "");
  for (const topo::fault& each : found.faults) {
    std::printf("%s: %s. Fix: %s\n", each.kind.c_str(), printable(each.message).c_str(),
                printable(each.fix).c_str());
  }
}

void print_survey_json(const topo::survey& found) {
  nlohmann::ordered_json report{{"version", 1}};
  for (const topo::rank_report& each : found.ranks) report["hosts"].push_back(each.host);
  report["lanes"] = nlohmann::json::array();
  report["faults"] = nlohmann::json::array();
  for (const topo::wire& lane : found.wires) {
    report["lanes"].push_back({{"from", lane.near.rank},
                               {"from_port", lane.near.port},
                               {"to", lane.far.rank},
                               {"to_port", lane.far.port},
                               {"kind", to_string(lane.kind)},
                               {"state", state_name(lane)},
                               {"bytes_per_second", lane.rate},
                               {"reverse_bytes_per_second", lane.reverse_rate.value_or(0)},
                               {"round_trip_seconds", lane.round_trip}});
  }
  for (const topo::fault& each : found.faults) {
    report["faults"].push_back({{"kind", each.kind},
                                {"from", each.from},
                                {"to", each.to},
                                {"message", each.message},
                                {"fix", each.fix}});
  }
  print_document(report);
}

std::string dot_string(const std::string& text) {
  std::string result = "\"";
  for (const char letter : printable(text)) {
    if (letter == '"' || letter == '\\') result += '\\';
    result += letter;
  }
  return result + '"';
}

void print_survey_dot(const topo::survey& found) {
  std::puts("graph cluster {\n  layout=circo\n  mindist=2.5\n  node [shape=box]");
  for (int rank = 0; rank < found.size(); ++rank) {
    const std::string label = format("%d: %s", rank, found.report(rank).host.c_str());
    std::printf("  %d [label=%s]\n", rank, dot_string(label).c_str());
  }
  for (const topo::wire& lane : found.wires) {
    std::printf(
        "  %d -- %d [taillabel=%s, headlabel=%s, label=%s%s]\n", lane.near.rank, lane.far.rank,
        dot_string(lane.near.port).c_str(), dot_string(lane.far.port).c_str(),
        dot_string(rate_or(lane, state_name(lane))).c_str(), lane.flagged ? ", color=red" : "");
  }
  for (const topo::fault& each : found.faults) {
    if (each.kind == "slow" || each.kind == "mtu") continue;
    std::printf("  %d -- %d [label=%s, color=red, style=dashed]\n", each.from, each.to,
                dot_string(each.kind).c_str());
  }
  std::puts("}");
}

void print_survey(const topo::survey& found, const topo_options& options) {
  if (options.json) print_survey_json(found);
  if (options.dot) print_survey_dot(found);
  if (!options.json && !options.dot) print_survey_table(found);
  // A launcher may end this rank as soon as another exits with a failure.
  std::fflush(stdout);
}

/// A collective. Yields whether `holds` is true on any rank.
usbrdma::task<bool> on_any_rank(usbrdma::group& world, bool holds) {
  std::array<std::int32_t, 1> flag{holds ? 1 : 0};
  co_await world.all_reduce(flag, usbrdma::reduce::max);
  co_return flag[0] != 0;
}

/// A collective. Rank 0 judges and prints, and every rank yields whether all is well.
usbrdma::task<bool> survey_group(usbrdma::context& ctx, usbrdma::group& world,
                                 topo::rank_report& own, const topo_options& options,
                                 const topo::plan& wanted) {
  // A busy processor can make a lane seem slow, so it must seem so several times.
  constexpr int most_passes = 3;
  const std::chrono::duration<double> time(options.seconds);
  topo::survey found;
  for (int pass = 0; pass < most_passes; ++pass) {
    co_await topo::measure_lanes(ctx, world, time, own.lanes);
    std::vector<topo::rank_report> reports = co_await topo::gather_reports(world, own);
    found = topo::take_survey(std::move(reports), wanted, static_cast<double>(options.least_rate));
    const bool seems_slow = std::ranges::count(found.faults, "slow", &topo::fault::kind) != 0;
    const bool again = co_await on_any_rank(world, seems_slow);
    if (!again) break;
  }
  if (world.rank() == 0) print_survey(found, options);
  const bool faulty = co_await on_any_rank(world, !found.faults.empty());
  co_return !faulty;
}

usbrdma::task<bool> survey_cluster(usbrdma::context& ctx, usbrdma::join_options joining,
                                   const topo_options& options, const topo::plan& wanted) {
  topo::rank_report own = topo::examine_own_machine();
  joining.probe_time = {};
  // With no lanes this rank could not join, and the others would not learn why.
  if (own.choice.matches_nothing()) joining.channel.lanes = "tcp,verbs,shm";
  usbrdma::group world = co_await usbrdma::join(ctx, joining);
  own.host = world.topology().host(world.rank());

  const int size = world.size();
  const bool fits = wanted.size() == 0 || wanted.size() == size;
  const bool misfit = co_await on_any_rank(world, !fits);
  bool sound = false;
  if (!misfit && size > 1) sound = co_await survey_group(ctx, world, own, options, wanted);
  co_await world.close();
  if (!fits) {
    throw std::runtime_error(format("%s describes %d ranks, but the group has %d",
                                    wanted.origin.c_str(), wanted.size(), size));
  }
  if (size == 1) {
    throw std::runtime_error(
        "this is the only rank, so no cable was tried: give --to HOST, or start topo on every "
        "machine, under a launcher or with USBRDMA_RANK, USBRDMA_SIZE and USBRDMA_COORDINATOR");
  }
  co_return sound;
}

/// The one argument is `--seconds`. Rank 0 has the plan, and gives the verdict.
usbrdma::task<> survey_on_host(usbrdma::context& ctx, usbrdma::join_options joining,
                               std::vector<std::string> arguments) {
  topo_options options;
  options.seconds = std::stod(arguments.at(0));
  const topo::plan none;
  co_await survey_cluster(ctx, joining, options, none);
}

bool survey_over_ssh(topo_options& options, const topo::plan& wanted) {
  for (ssh::destination& each : options.launch.to) {
    each.arguments = {format("%.17g", options.seconds)};
  }
  bool sound = false;
  const auto survey = [&](usbrdma::context& ctx, usbrdma::join_options joining) -> usbrdma::task<> {
    sound = co_await survey_cluster(ctx, joining, options, wanted);
  };
  ssh::run(options.launch, survey);
  return sound;
}

bool survey_under_launcher(const topo_options& options, const topo::plan& wanted) {
  usbrdma::join_options joining;
  joining.channel = channel_options();
  usbrdma::context ctx;
  return ctx.run(survey_cluster(ctx, joining, options, wanted));
}

void run_topo(topo_options options) {
  for (const char* name : {"JACCL_IBV_DEVICES", "MLX_IBV_DEVICES"}) {
    const char* path = std::getenv(name);
    if (options.file.empty() && path != nullptr) options.file = path;
  }
  topo::plan wanted = options.file.empty() ? topo::plan() : topo::read_plan(options.file);
  if (options.dry_run) return print_plan(wanted, options.json);
  // A device matrix does not say that it is a ring's, so mlx.launch says it in a variable.
  for (const char* name : {"JACCL_RING", "MLX_JACCL_RING"}) {
    if (std::getenv(name) != nullptr) wanted.links = topo::shape::ring;
  }
  if (options.expect != topo::shape::any) {
    wanted.links = options.expect;
    wanted.allows_lan = false;
  }
  const bool sound = options.launch.to.empty() ? survey_under_launcher(options, wanted)
                                               : survey_over_ssh(options, wanted);
  if (!sound) throw CLI::RuntimeError(1);
}

}  // namespace

void add_topo_command(CLI::App& app) {
  auto options = std::make_shared<topo_options>();
  CLI::App* command = app.add_subcommand("topo", "Show how the ranks of a cluster are cabled");
  command->footer(
      "Give --to, or start it on every machine as you would start a job. Rank 0 prints.\n"
      "Every rank exits with 1 if there is a fault, such as a slow, crossed or missing cable.");
  ssh::add_options(*command, options->launch, ssh::paths::refused, survey_on_host);
  CLI::Option* file = command
                          ->add_option("--hostfile,--devices", options->file,
                                       "An MLX hostfile or device matrix to compare with")
                          ->type_name("FILE");
  static const std::map<std::string, topo::shape> shapes{
      {"chain", topo::shape::chain}, {"ring", topo::shape::ring}, {"mesh", topo::shape::mesh}};
  command
      ->add_option_function<std::string>(
          "--expect", [options](const std::string& name) { options->expect = shapes.at(name); },
          "Which ranks need a cable, in the order of their numbers")
      ->check(CLI::IsMember(shapes).description(""))
      ->type_name("chain|ring|mesh");
  command->add_option("--min-rate", options->least_rate, "Call a lane slow below this, as in 9gbit")
      ->transform(parsed_by(parse_rate))
      ->type_name("RATE");
  command
      ->add_option("--seconds", options->seconds,
                   "How long to measure each link, in each direction")
      ->check(seconds_between(0.01, 10))
      ->type_name("S")
      ->capture_default_str();
  CLI::Option* json = command->add_flag("--json", options->json, "Print JSON");
  CLI::Option* dot =
      command->add_flag("--dot", options->dot, "Print a Graphviz drawing")->excludes(json);
  command
      ->add_flag("--dry-run", options->dry_run,
                 "Only read the --hostfile, and print what it asks for")
      ->needs(file)
      ->excludes(dot);
  command->callback([options] { run_topo(*options); });
}

}  // namespace cli
