// `usbrdma completion`: the shell asks the tool at each Tab, and the tool looks in its own tree of
// commands. So a new command or option needs nothing here.

#include <algorithm>
#include <cstdio>
#include <iostream>
#include <sstream>
#include <string>
#include <vector>

#include "commands.hpp"

namespace {

using word_list = std::vector<std::string>;

// Where the tool has nothing to offer, `-o default` completes file names.
constexpr const char* bash_script = R"(_usbrdma() {
  mapfile -t COMPREPLY < <(printf '%s\0' "${COMP_WORDS[@]:1:COMP_CWORD}" |
    "${1/#\~\//$HOME/}" completion bash --complete 2>/dev/null)
}
complete -o default -F _usbrdma usbrdma
)";

/// CLI11 shows the members of a `CLI::IsMember` only in its complaint: "? not in {a,b}".
word_list choices_of(CLI::Option& option) {
  constexpr std::string_view lead = "? not in {";
  std::string complaint;
  try {
    complaint = (*option.get_validator(0))(std::string("?"));
  } catch (const CLI::OptionNotFound&) {
    return {};
  }
  if (!complaint.starts_with(lead)) return {};
  word_list choices;
  std::istringstream list(complaint.substr(lead.size(), complaint.size() - lead.size() - 1));
  for (std::string choice; std::getline(list, choice, ',');) choices.push_back(choice);
  return choices;
}

word_list option_names(const CLI::App& command) {
  word_list names;
  for (const CLI::Option* option : command.get_options()) {
    if (option->get_group().empty()) continue;  // It is hidden from --help too.
    for (const std::string& name : option->get_lnames()) names.push_back("--" + name);
    for (const std::string& name : option->get_snames()) names.push_back("-" + name);
  }
  return names;
}

CLI::App* subcommand_named(CLI::App& command, const std::string& name) {
  const auto found =
      command.get_subcommands([&](CLI::App* each) { return each->check_name(name); });
  return found.empty() ? nullptr : found.front();
}

/// What may follow `before`, for a word that starts as `typed` does.
word_list candidates_after(CLI::App& app, const word_list& before, const std::string& typed) {
  CLI::App* command = &app;
  CLI::Option* awaiting_value = nullptr;
  std::size_t arguments = 0;
  for (const std::string& word : before) {
    if (word == "--") return {};
    if (awaiting_value != nullptr) {
      if (word != "=") awaiting_value = nullptr;  // Bash makes three words of --op=send.
    } else if (word.starts_with('-')) {
      CLI::Option* option = command->get_option_no_throw(word);
      if (option != nullptr && option->get_items_expected_min() > 0) awaiting_value = option;
    } else if (CLI::App* chosen = subcommand_named(*command, word)) {
      command = chosen;
    } else {
      ++arguments;
    }
  }
  if (awaiting_value != nullptr) return choices_of(*awaiting_value);
  if (typed.starts_with('-')) return option_names(*command);

  const auto positionals =
      command->get_options([](const CLI::Option* each) { return each->get_positional(); });
  if (arguments < positionals.size())
    return choices_of(*command->get_option(positionals[arguments]->get_name()));
  word_list names;
  for (const CLI::App* each : command->get_subcommands({})) {
    if (!each->get_group().empty()) names.push_back(each->get_name());
  }
  return names;
}

/// The words come on standard input, where the parser does not take them for our own.
void print_completions(CLI::App& app) {
  word_list words;
  for (std::string word; std::getline(std::cin, word, '\0');) words.push_back(word);
  if (words.empty() || words.back() == "=") words.emplace_back();
  const std::string typed = words.back();
  words.pop_back();
  for (const std::string& each : candidates_after(app, words, typed)) {
    if (each.starts_with(typed)) std::puts(each.c_str());
  }
}

}  // namespace

void cli::add_completion_command(CLI::App& app) {
  CLI::App* command = app.add_subcommand("completion", "Print the script for a shell's Tab key");
  command->footer("Example, for ~/.bashrc: eval \"$(usbrdma completion bash)\"");
  command->add_option("SHELL", "Only bash")
      ->check(CLI::IsMember({"bash"}).description(""))
      ->type_name("")
      ->required();
  const CLI::Option* complete = command->add_flag("--complete")->group("");
  command->callback([&app, complete] {
    if (complete->count() != 0) return print_completions(app);
    std::fputs(bash_script, stdout);
  });
}
