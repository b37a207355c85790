#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <exception>
#include <memory>
#include <string>

#include "commands.hpp"
#include "key_rule.hpp"

namespace {

constexpr int failure_status = 1;
constexpr int usage_status = 2;

constexpr const char* environment_help = R"(Environment:
  USBRDMA_LANES            What may carry data: tcp, verbs, shm, tcp:IFACE, verbs:DEVICE
  USBRDMA_KEY_FILE         The key that both sides must hold (default ~/.config/usbrdma/key)
  USBRDMA_PEER_TIMEOUT_MS  Silence after which a peer is lost (default 10000)
  USBRDMA_PORTS            FIRST-LAST: the only ports to pick, as for a firewall
  USBRDMA_STATUS           off hides a process from `usbrdma status`
  USBRDMA_LOG              error, warn (default), info or debug)";

void complain(const char* message) {
  std::fprintf(stderr, "usbrdma: %s\n", cli::printable(message, /*multiline=*/true).c_str());
}

/// Leaves out which options need or exclude which. The error for a wrong pair says that.
class brief_help : public CLI::Formatter {
 public:
  std::string make_option_opts(const CLI::Option* option) const override {
    const std::string text = CLI::Formatter::make_option_opts(option);
    return text.substr(0, std::min(text.find(" Needs:"), text.find(" Excludes:")));
  }
};

int run_command(int argc, char** argv) {
  CLI::App app("Joins all the links between two machines into one channel.", "usbrdma");
  app.set_version_flag("--version", "usbrdma " USBRDMA_TOOL_VERSION);
  app.require_subcommand(0, 1);
  app.formatter(std::make_shared<brief_help>());

  // The subcommands, in the order that --help lists them.
  cli::add_bench_command(app);
  cli::add_keygen_command(app);
  cli::add_exec_command(app);
  cli::add_tunnel_command(app);
  cli::add_run_command(app);
  cli::add_doctor_command(app);
  cli::add_topo_command(app);
  cli::add_status_command(app);
  cli::add_sync_command(app);
  cli::add_serve_command(app);
  cli::add_pull_command(app);
  cli::add_list_command(app);

  cli::add_completion_command(app);
  cli::add_help_command(app);

  // These need no key, but must be able to reach a peer that has none.
  for (const char* name : {"bench", "topo", "pull", "list"})
    cli::add_no_key_flag(*app.get_subcommand(name));

  // Set last, or every subcommand would inherit it.
  app.footer(environment_help);
  try {
    app.parse(argc, argv);
  } catch (const CLI::RuntimeError& status) {
    return status.get_exit_code();
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    complain(error.what());
    const auto chosen = app.get_subcommands();
    const std::string command = chosen.empty() ? "" : " " + chosen.front()->get_name();
    std::fprintf(stderr, "See 'usbrdma%s --help'.\n", command.c_str());
    return usage_status;
  }
  if (!app.get_subcommands().empty()) return 0;
  std::fputs(app.help().c_str(), stderr);
  return usage_status;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const int status = run_command(argc, argv);
    if (std::fflush(stdout) == 0 && !std::ferror(stdout)) return status;
    complain("cannot write to standard output");
  } catch (const std::exception& error) {
    complain(error.what());
  }
  return failure_status;
}
