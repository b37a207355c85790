// The subcommands of `usbrdma`, one to a file.
//
// Each adds its options and a callback. A callback reports failure by throwing: `main` prints the
// message and exits with 1, or with 2 for a `CLI::ValidationError`. To set the status without a
// message, throw `CLI::RuntimeError(status)`.
#pragma once

#include <CLI/CLI.hpp>
#include <charconv>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>

#include "units.hpp"

namespace cli {

/// The port, if `address` has the form `HOST:PORT`.
inline std::optional<std::uint16_t> port_of(std::string_view address) {
  const std::size_t colon = address.rfind(':');
  if (colon == std::string_view::npos || colon == 0) return {};
  if (address.find('/') != std::string_view::npos) return {};
  const char* end = address.data() + address.find_last_not_of(' ') + 1;
  std::uint16_t port = 0;
  const auto [rest, error] = std::from_chars(address.data() + colon + 1, end, port);
  if (error != std::errc{} || rest != end) return {};
  return port;
}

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

/// For `option->check(...)`: refuses what is plainly no comma list of `HOST:PORT`.
inline CLI::Validator address_list() {
  auto check = [](const std::string& list) -> std::string {
    std::istringstream items(list + ",");
    for (std::string item; std::getline(items, item, ',');) {
      if (!port_of(item)) return "'" + item + "' is not HOST:PORT";
    }
    return {};
  };
  return {check, ""};
}

/// For `option->check(...)`: a time from `least` to `most` seconds.
inline CLI::Validator seconds_between(double least, double most) {
  auto check = [least, most](const std::string& text) -> std::string {
    double seconds = 0;
    const char* end = text.data() + text.size();
    const auto [rest, error] = std::from_chars(text.data(), end, seconds);
    if (error == std::errc{} && rest == end && seconds >= least && seconds <= most) return {};
    return format("'%s' is not a number of seconds from %g to %g", text.c_str(), least, most);
  };
  return {check, ""};
}

void add_completion_command(CLI::App& app);
/// Call it last: it takes the names of the others.
void add_help_command(CLI::App& app);
void add_bench_command(CLI::App& app);
void add_keygen_command(CLI::App& app);
void add_exec_command(CLI::App& app);
void add_tunnel_command(CLI::App& app);
void add_run_command(CLI::App& app);
void add_doctor_command(CLI::App& app);
void add_topo_command(CLI::App& app);
void add_status_command(CLI::App& app);
void add_sync_command(CLI::App& app);
void add_serve_command(CLI::App& app);
void add_pull_command(CLI::App& app);
void add_list_command(CLI::App& app);

}  // namespace cli
