// The options of `--to`.

#include <algorithm>
#include <cctype>

#include "other_rank.hpp"

namespace cli::ssh {
namespace {

/// The items of a comma list, in which `\,` is a comma.
std::vector<std::string> split_destinations(std::string_view list) {
  std::vector<std::string> items(1);
  for (; !list.empty(); list.remove_prefix(1)) {
    if (list.starts_with(',')) {
      items.emplace_back();
      continue;
    }
    if (list.starts_with("\\,")) list.remove_prefix(1);
    items.back() += list.front();
  }
  return items;
}

/// ssh may put a host's name in a ProxyCommand, so one that means anything to a shell is refused.
bool is_ssh_host(std::string_view text) {
  const auto is_plain = [](char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 ||
           std::string_view("._-@:%+").find(letter) != std::string_view::npos;
  };
  const std::string_view host = text.substr(text.rfind('@') + 1);
  return !host.empty() && !host.starts_with('-') && !text.starts_with('-') &&
         std::ranges::all_of(text, is_plain);
}

/// Reads `[USER@]HOST[:PATH]`. An IPv6 address is in square brackets.
destination parse_destination(const std::string& item, paths syntax) {
  const std::size_t open = item.find_first_of("[:");
  const bool bracketed = open != std::string::npos && item[open] == '[';
  const std::size_t colon = item.find(':', bracketed ? item.find(']', open) : 0);
  destination found;
  found.host = item.substr(0, colon);
  if (bracketed && found.host.ends_with(']')) found.host.erase(open, 1).pop_back();
  if (colon != std::string::npos) found.path = item.substr(colon + 1);
  if (is_ssh_host(found.host) &&
      (!found.path || (syntax == paths::allowed && !found.path->empty()))) {
    return found;
  }
  throw CLI::ValidationError("--to", "'" + item + "' is not [USER@]HOST" +
                                         (syntax == paths::allowed ? " or [USER@]HOST:PATH" : ""));
}

void add_destinations(launch_options& options, const std::string& list, paths syntax) {
  for (const std::string& item : split_destinations(list)) {
    destination next = parse_destination(item, syntax);
    const auto is_same = [&next](const destination& other) {
      return other.host == next.host && other.path == next.path;
    };
    if (std::ranges::any_of(options.to, is_same)) {
      throw CLI::ValidationError("--to", "'" + item + "' is named twice");
    }
    if (options.to.size() == 255) throw CLI::ValidationError("--to", "it takes at most 255 hosts");
    options.to.push_back(std::move(next));
  }
}

}  // namespace

void add_options(CLI::App& command, launch_options& options, paths syntax, other_rank remote) {
  options.command = command.get_name();
  const auto add = [&options, syntax](const std::vector<std::string>& lists) {
    for (const std::string& list : lists) add_destinations(options, list, syntax);
  };
  CLI::Option* to = command
                        .add_option_function<std::vector<std::string>>(
                            "--to", add, "Start the other ranks on these hosts, with ssh")
                        ->allow_extra_args(false)
                        ->type_name(syntax == paths::allowed ? "HOST[:PATH]," : "HOST,");
  command.add_option("--ssh", options.ssh, "How to run ssh, as in 'ssh -p 2222'")
      ->type_name("COMMAND")
      ->needs(to);
  command.add_option("--remote-tool", options.tool, "Where usbrdma is on those hosts")
      ->type_name("PATH")
      ->needs(to);
  // Like --version, it acts before the command's required arguments are missed.
  const auto run_remote = [remote = std::move(remote)] {
    started_rank().run(remote);
    throw CLI::RuntimeError(0);
  };
  command.add_flag_callback(rank_flag, run_remote)->group("");
}

}  // namespace cli::ssh
