#include "report.hpp"

#include <array>
#include <nlohmann/json.hpp>

#include "../units.hpp"

namespace cli::doctor {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(advice, fedora, network_manager)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(port, name, state, mtu, is_cabled, has_default_route, subnets)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(lane_choice, matched, unmatched)

}  // namespace cli::doctor

namespace cli::topo {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(lane_report, peer, port, peer_port, kind, state, rate,
                                   round_trip)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(rank_report, host, machine, commands, ports, choice, choice_fix,
                                   lanes)

namespace {

constexpr int report_version = 1;
constexpr std::uint64_t longest_report = 4 << 20;

std::string encode_report(const rank_report& report) {
  nlohmann::json fields = report;
  fields["version"] = report_version;
  return fields.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

rank_report decode_report(std::string_view text, int rank, int size) {
  const auto refusal = [rank](const char* why) {
    return std::runtime_error(format("cannot read the report of rank %d: %s", rank, why));
  };
  try {
    const nlohmann::json fields = nlohmann::json::parse(text);
    if (fields.at("version") != report_version) throw refusal("it runs another version of topo");
    auto report = fields.get<rank_report>();
    for (const lane_report& lane : report.lanes) {
      if (lane.peer < 0 || lane.peer >= size) throw refusal("it names a rank that is not there");
    }
    return report;
  } catch (const nlohmann::json::exception& failure) {
    throw refusal(failure.what());
  }
}

}  // namespace

rank_report examine_own_machine() {
  const doctor::examination machine("/");
  rank_report own;
  own.machine = machine.read("proc/sys/kernel/random/boot_id") + machine.link("proc/self/ns/net");
  own.commands = doctor::advice::for_machine(machine);
  own.ports = doctor::list_ports(machine);
  own.choice = doctor::read_lane_choice(machine, own.ports);
  own.choice_fix = doctor::mend_lane_choice(machine, own.ports);
  return own;
}

usbrdma::task<std::vector<rank_report>> gather_reports(usbrdma::group& world,
                                                       const rank_report& own) {
  std::string text = encode_report(own);
  std::array<std::uint64_t, 1> longest{text.size()};
  co_await world.all_reduce(longest, usbrdma::reduce::max);
  if (longest[0] > longest_report) throw std::runtime_error("a rank's report is over 4 MiB long");
  text.resize(longest[0], ' ');

  const int count = world.rank() == 0 ? world.size() : 0;
  std::string all(text.size() * static_cast<std::size_t>(count), ' ');
  co_await world.gather(std::as_bytes(std::span(text)), std::as_writable_bytes(std::span(all)), 0);
  std::vector<rank_report> reports;
  for (int rank = 0; rank < count; ++rank) {
    const std::string_view part(&all[reports.size() * text.size()], text.size());
    reports.push_back(decode_report(part, rank, count));
  }
  co_return reports;
}

}  // namespace cli::topo
