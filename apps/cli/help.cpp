#include <cstdio>
#include <memory>
#include <string>
#include <vector>

#include "commands.hpp"

void cli::add_help_command(CLI::App& app) {
  CLI::App* command = app.add_subcommand("help", "Describe a command, as its --help does");
  std::vector<std::string> names;
  for (const CLI::App* each : app.get_subcommands({})) {
    if (!each->get_group().empty()) names.push_back(each->get_name());
  }
  auto topic = std::make_shared<std::string>();
  command->add_option("COMMAND", *topic, "Without one, the commands are listed")
      ->check(CLI::IsMember(names).description(""))
      ->type_name("");
  command->callback([&app, topic] {
    // `app.help()` would describe the command that is running, which is this one.
    const std::string text = topic->empty() ? app.get_formatter()->make_help(
                                                  &app, app.get_name(), CLI::AppFormatMode::Normal)
                                            : app.get_subcommand(*topic)->help(app.get_name());
    std::fputs(text.c_str(), stdout);
  });
}
