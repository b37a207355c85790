#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <limits>
#include <map>
#include <memory>
#include <stdexcept>
#include <thread>

#include "commands.hpp"
#include "status/report.hpp"

namespace cli::status {
namespace {

struct arguments {
  std::vector<int> pids;
  bool watch = false;
  double interval = 1;
  bool json = false;
  bool prometheus = false;
};

/// Tells which processes still live, whether or not they have a context at the moment.
class process_watch {
 public:
  explicit process_watch(const std::vector<int>& pids) {
    for (const int pid : pids) stat_files_.try_emplace(pid, format("/proc/%d/stat", pid));
  }

  std::vector<int> living() {
    std::vector<int> pids;
    for (auto& [pid, file] : stat_files_) {
      if (lives(file)) pids.push_back(pid);
    }
    return pids;
  }

 private:
  /// The file reads "PID (COMMAND) STATE ...", and fails once its process has been reaped, even if
  /// the number has passed to another.
  static bool lives(std::ifstream& file) {
    std::string text;
    if (!std::getline(file.seekg(0), text, '\0')) return false;
    const char state = text.at(text.rfind(')') + 2);
    return state != 'Z' && state != 'X';
  }

  std::map<int, std::ifstream> stat_files_;
};

void require_all(const std::vector<int>& pids, const std::vector<process>& found) {
  for (const int pid : pids) {
    if (std::ranges::count(found, pid, &process::pid) != 0) continue;
    throw std::runtime_error(
        format("process %d publishes no status: it has ended, is another user's, does not use "
               "usbrdma, or runs with USBRDMA_STATUS=off",
               pid));
  }
}

std::string report(const arguments& given, const std::vector<process>& found) {
  if (given.prometheus) return as_prometheus(found);
  if (given.json) return as_json(found, /*on_one_line=*/given.watch);
  if (found.empty() && !given.pids.empty()) return "No watched process has a context now.\n";
  return as_text(found);
}

/// False if standard output has failed, which `main` reports.
bool print(const std::string& text) {
  return std::fputs(text.c_str(), stdout) >= 0 && std::fflush(stdout) == 0;
}

void run(const arguments& given) {
  process_watch watched(given.watch ? given.pids : std::vector<int>());
  std::vector<process> found = usbrdma::running_processes(given.pids);
  require_all(given.pids, found);
  const bool repeats_text = given.watch && !given.json;
  const bool redraws = repeats_text && ::isatty(STDOUT_FILENO) != 0;
  const char* before = redraws ? "\033[H\033[J" : "";
  const char* after = repeats_text && !redraws ? "\n" : "";
  while (print(before + report(given, found) + after) && given.watch) {
    std::this_thread::sleep_for(std::chrono::duration<double>(given.interval));
    const std::vector<int> living = watched.living();
    if (living.empty() && !given.pids.empty()) return;
    found = usbrdma::running_processes(living);
  }
}

constexpr const char* more_help =
    R"(It reads what each process has published, so it neither wakes nor waits for any.
A process that runs with USBRDMA_STATUS=off publishes nothing.)";

}  // namespace
}  // namespace cli::status

void cli::add_status_command(CLI::App& app) {
  auto given = std::make_shared<status::arguments>();
  CLI::App* command =
      app.add_subcommand("status", "Show the peers and lanes of your running processes");
  command->footer(status::more_help);
  command->callback([given] { status::run(*given); });

  command->add_option("PID", given->pids, "Show only these processes")
      ->check(CLI::Range(1, std::numeric_limits<int>::max()).description(""))
      ->type_name("");
  CLI::Option* watch = command->add_flag(
      "--watch", given->watch, "Repeat until interrupted, or until every PID given has ended");
  command->add_option("--interval", given->interval, "With --watch: the pause (default: 1)")
      ->check(seconds_between(0.05, 86400))
      ->type_name("S")
      ->needs(watch);
  CLI::Option* json =
      command->add_flag("--json", given->json, "Print JSON; with --watch, a line each time");
  command->add_flag("--prometheus", given->prometheus, "Print metrics in Prometheus's text format")
      ->excludes(json)
      ->excludes(watch);
}
