// The subcommands of `usbrdma`, one to a file.
//
// Each adds its options and a callback. A callback reports failure by throwing: `main` prints the
// message and exits with 1, or with 2 for a `CLI::ValidationError`. To set the status without a
// message, throw `CLI::RuntimeError(status)`.
#pragma once

#include <CLI/CLI.hpp>
#include <stdexcept>
#include <string>

#include "units.hpp"

namespace cli {

/// For `option->transform(...)`: rewrites the argument as the number that `parse` reads from it.
inline CLI::Validator parsed_by(std::uint64_t (*parse)(std::string_view)) {
  auto rewrite = [parse](std::string& text) -> std::string {
    try {
      text = std::to_string(parse(text));
      return {};
    } catch (const std::invalid_argument& error) {
      return error.what();
    }
  };
  return {rewrite, ""};
}

void add_bench_command(CLI::App& app);
void add_keygen_command(CLI::App& app);
void add_tunnel_command(CLI::App& app);
void add_run_command(CLI::App& app);
void add_doctor_command(CLI::App& app);
void add_topo_command(CLI::App& app);
void add_sync_command(CLI::App& app);
void add_serve_command(CLI::App& app);
void add_pull_command(CLI::App& app);

}  // namespace cli
