// `usbrdma topo`: run on every rank, it shows which port reaches which, and what is wrong.

#include <array>
#include <cstdlib>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "options.hpp"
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
};

std::string state_name(const topo::wire& lane) { return std::string(to_string(lane.state)); }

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
    const std::string& host = found.hosts.at(static_cast<std::size_t>(at.rank));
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
                lane.rate > 0 ? format_rate(lane.rate).c_str() : "-",
                lane.round_trip > 0 ? format_seconds(lane.round_trip).c_str() : "-",
                lane.flagged ? "  !" : "");
  }
  std::puts(found.faults.empty() ? "\nno faults" : "");
  for (const topo::fault& each : found.faults) {
    std::printf("%s: %s\n", each.kind.c_str(), printable(each.message).c_str());
  }
}

void print_survey_json(const topo::survey& found) {
  nlohmann::ordered_json report{{"version", 1}, {"hosts", found.hosts}};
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
                               {"round_trip_seconds", lane.round_trip}});
  }
  for (const topo::fault& each : found.faults) {
    report["faults"].push_back(
        {{"kind", each.kind}, {"from", each.from}, {"to", each.to}, {"message", each.message}});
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
  for (std::size_t rank = 0; rank < found.hosts.size(); ++rank) {
    const std::string label = format("%zu: %s", rank, found.hosts[rank].c_str());
    std::printf("  %zu [label=%s]\n", rank, dot_string(label).c_str());
  }
  for (const topo::wire& lane : found.wires) {
    std::printf("  %d -- %d [taillabel=%s, headlabel=%s, label=%s%s]\n", lane.near.rank,
                lane.far.rank, dot_string(lane.near.port).c_str(),
                dot_string(lane.far.port).c_str(),
                dot_string(lane.rate > 0 ? format_rate(lane.rate) : state_name(lane)).c_str(),
                lane.flagged ? ", color=red" : "");
  }
  for (const topo::fault& each : found.faults) {
    if (each.kind == "slow") continue;
    std::printf("  %d -- %d [label=%s, color=red, style=dashed]\n", each.from, each.to,
                dot_string(each.kind).c_str());
  }
  std::puts("}");
}

/// Rank 0 judges and prints, and every rank yields its verdict.
usbrdma::task<bool> survey_cluster(usbrdma::context& ctx, const topo_options& options,
                                   const topo::plan& wanted) {
  usbrdma::join_options joining;
  joining.channel = channel_options();
  joining.probe_time = std::chrono::milliseconds(std::llround(options.seconds * 1e3));
  usbrdma::group world = co_await usbrdma::join(ctx, joining);

  const bool fits = wanted.size() == 0 || wanted.size() == world.size();
  std::array<std::int32_t, 1> sound{fits ? 1 : 0};
  if (world.rank() == 0 && fits && world.size() > 1) {
    const topo::survey found =
        topo::take_survey(world.topology(), wanted, static_cast<double>(options.least_rate));
    if (options.json) print_survey_json(found);
    if (options.dot) print_survey_dot(found);
    if (!options.json && !options.dot) print_survey_table(found);
    // A launcher may end this rank as soon as another exits with a failure.
    std::fflush(stdout);
    sound[0] = found.faults.empty() ? 1 : 0;
  }
  const int size = world.size();
  co_await world.all_reduce(sound, usbrdma::reduce::min);
  co_await world.close();
  if (!fits) {
    throw std::runtime_error(format("%s describes %d ranks, but the group has %d",
                                    wanted.origin.c_str(), wanted.size(), size));
  }
  if (size == 1) {
    throw std::runtime_error(
        "this is the only rank, so no cable was tried: start topo on every "
        "machine, under a launcher or with USBRDMA_RANK, USBRDMA_SIZE and "
        "USBRDMA_COORDINATOR");
  }
  co_return sound[0] != 0;
}

void run_topo(topo_options options) {
  for (const char* name : {"JACCL_IBV_DEVICES", "MLX_IBV_DEVICES"}) {
    const char* path = std::getenv(name);
    if (options.file.empty() && path != nullptr) options.file = path;
  }
  topo::plan wanted = options.file.empty() ? topo::plan() : topo::read_plan(options.file);
  if (options.dry_run) return print_plan(wanted, options.json);
  if (options.expect != topo::shape::any) wanted.links = options.expect;
  usbrdma::context ctx;
  if (!ctx.run(survey_cluster(ctx, options, wanted))) throw CLI::RuntimeError(1);
}

}  // namespace

void add_topo_command(CLI::App& app) {
  auto options = std::make_shared<topo_options>();
  CLI::App* command = app.add_subcommand("topo", "Show how the ranks of a cluster are cabled");
  command->footer(
      "Start it on every machine, as you would start a job. Rank 0 prints.\n"
      "Every rank exits with 1 if a cable is slow, crossed or missing.");
  CLI::Option* file = command
                          ->add_option("--hostfile,--devices", options->file,
                                       "An MLX hostfile or device matrix to compare with")
                          ->type_name("FILE");
  static const std::map<std::string, topo::shape> shapes{
      {"chain", topo::shape::chain}, {"ring", topo::shape::ring}, {"mesh", topo::shape::mesh}};
  command
      ->add_option_function<std::string>(
          "--expect", [options](const std::string& name) { options->expect = shapes.at(name); },
          "Which ranks must be linked, in the order of their numbers")
      ->check(CLI::IsMember(shapes).description(""))
      ->type_name("chain|ring|mesh");
  command->add_option("--min-rate", options->least_rate, "Call a lane slow below this, as in 9gbit")
      ->transform(parsed_by(parse_rate))
      ->type_name("RATE");
  command->add_option("--seconds", options->seconds, "How long to measure each link")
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
