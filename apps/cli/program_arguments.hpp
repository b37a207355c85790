// For the commands that run a program of the user's.
#pragma once

#include <CLI/CLI.hpp>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace cli {

/// Makes `command` end in `-- PROGRAM ARGUMENT...`, and gives those words to `run` unchanged.
inline void run_with_program(CLI::App& command, std::function<void(std::vector<std::string>)> run) {
  // As a list, CLI11 would split an argument that is in square brackets.
  auto program = std::make_shared<std::string>();
  command.add_option("command", *program, "After --, the program and its arguments")
      ->type_name("")
      ->required();
  command.prefix_command();
  command.callback([&command, program, run = std::move(run)] {
    std::vector<std::string> words = command.remaining();
    if (!words.empty() && words.front() != "--") {
      throw CLI::ValidationError("'" + words.front() + "' is not an option of " +
                                 command.get_name() + ": put -- before the command");
    }
    words.resize(std::max<std::size_t>(words.size(), 1));
    words.front() = *program;
    run(std::move(words));
  });
}

}  // namespace cli
