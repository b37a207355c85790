// `--to`: a command runs as rank 0 here, and starts its other ranks with the user's ssh.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/group/options.hpp>
#include <usbrdma/io/context.hpp>

namespace cli::ssh {

struct destination {
  /// `[USER@]HOST`, as ssh takes it.
  std::string host;
  /// What followed a colon.
  std::optional<std::string> path;
  /// For the command to fill in. They cross on standard input, so no shell sees them.
  std::vector<std::string> arguments;
};

struct launch_options {
  /// Ranks 1, 2 and so on.
  std::vector<destination> to;
  std::string command;
  std::string ssh = "ssh";
  std::string tool = "usbrdma";
};

/// A rank's work. It joins with the options, which hold a key that was made for this run.
using first_rank = std::function<usbrdma::task<>(usbrdma::context&, usbrdma::join_options)>;
using other_rank = std::function<usbrdma::task<>(usbrdma::context&, usbrdma::join_options,
                                                 std::vector<std::string> arguments)>;

enum class paths : bool { refused, allowed };

/// Adds `--to` and its companions, and the hidden flag with which `command` runs `remote` instead.
/// `remote` must leave standard output alone. Its standard error is shown at rank 0.
void add_options(CLI::App& command, launch_options& options, paths syntax, other_rank remote);

/// Starts the other ranks, and runs `local`. However that ends, they end too. Call it while the
/// process has one thread.
void run(const launch_options& options, const first_rank& local);

}  // namespace cli::ssh
