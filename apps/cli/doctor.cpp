// `usbrdma doctor`: says what on this machine stands in the way of speed, and how to mend it.

#include <array>
#include <memory>
#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "doctor/examination.hpp"

namespace cli {
namespace {

struct doctor_options {
  std::string root = "/";
  bool json = false;
  bool strict = false;
};

const char* name_of(doctor::severity level) {
  return std::array{"ok", "warning", "error"}.at(static_cast<std::size_t>(level));
}

void run_doctor(const doctor_options& options) {
  doctor::examination machine(std::filesystem::canonical(options.root));
  if (!machine.exists("sys/class")) {
    throw std::runtime_error(machine.full("sys").string() +
                             " holds no sysfs, so nothing can be checked");
  }
  doctor::check_system(machine);
  doctor::check_idle_states(machine);
  doctor::check_key(machine);
  doctor::check_lane_choice(machine);
  doctor::check_interfaces(machine);
  doctor::check_shared_subnets(machine);
  doctor::check_thunderbolt(machine);
  doctor::check_rdma(machine);

  const std::vector<doctor::finding>& findings = machine.findings();
  const long errors =
      std::ranges::count(findings, doctor::severity::error, &doctor::finding::level);
  const long warnings =
      std::ranges::count(findings, doctor::severity::warning, &doctor::finding::level);
  if (options.json) {
    nlohmann::ordered_json report{{"version", 1}, {"errors", errors}, {"warnings", warnings}};
    for (const doctor::finding& each : findings) {
      report["findings"].push_back({{"level", name_of(each.level)},
                                    {"check", each.check},
                                    {"subject", each.subject},
                                    {"message", each.message},
                                    {"fix", each.fix}});
    }
    std::puts(report.dump(2, ' ', false, nlohmann::json::error_handler_t::replace).c_str());
  } else {
    for (const doctor::finding& each : findings) {
      std::printf("%-8s %s: %s\n", name_of(each.level), printable(each.subject).c_str(),
                  printable(each.message).c_str());
      if (!each.fix.empty()) std::printf("         fix: %s\n", printable(each.fix).c_str());
    }
    std::printf("\n%ld error%s, %ld warning%s\n", errors, errors == 1 ? "" : "s", warnings,
                warnings == 1 ? "" : "s");
  }
  if (errors > 0 || (options.strict && warnings > 0)) throw CLI::RuntimeError(1);
}

}  // namespace

void add_doctor_command(CLI::App& app) {
  auto options = std::make_shared<doctor_options>();
  CLI::App* command = app.add_subcommand("doctor", "Check this machine, and say how to mend it");
  command->footer("It changes nothing. The exit status is 1 if there is an error.");
  command->add_flag("--json", options->json, "Print JSON");
  command->add_flag("--strict", options->strict, "Fail on warnings too");
  command
      ->add_option("--root", options->root, "Check the sys, proc, dev, etc and usr in this folder")
      ->check(CLI::ExistingDirectory.description(""))
      ->type_name("DIR");
  command->callback([options] { run_doctor(*options); });
}

}  // namespace cli
