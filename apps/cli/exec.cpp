#include <elf.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "../common/engine_options.hpp"
#include "../common/exec_settings.hpp"
#include "commands.hpp"
#include "key_rule.hpp"
#include "program_arguments.hpp"

namespace cli::exec {
namespace {

namespace fs = std::filesystem;

struct arguments {
  std::string ports = exec_settings::default_ports;
  bool no_key = false;
};

fs::path find_library() {
  const fs::path folder = fs::canonical("/proc/self/exe").parent_path();
  // Where it is installed, and where it is built.
  for (const char* place : {USBRDMA_PRELOAD_FROM_BINDIR, "../preload"}) {
    const fs::path library = (folder / place / "libusbrdma-preload.so").lexically_normal();
    if (!fs::exists(library)) continue;
    if (library.native().find_first_of(" :") == std::string::npos) return library;
    throw std::runtime_error("LD_PRELOAD cannot name " + library.string() +
                             ", which has a space or a colon. Install usbrdma elsewhere.");
  }
  throw std::runtime_error(
      "libusbrdma-preload.so is not beside this tool. Build and install all of usbrdma with "
      "Meson.");
}

fs::path find_program(const std::string& name) {
  if (name.find('/') != std::string::npos) return name;
  const char* path = std::getenv("PATH");
  std::istringstream folders(path != nullptr ? path : "/usr/bin:/bin");
  for (std::string folder; std::getline(folders, folder, ':');) {
    fs::path program = fs::path(folder.empty() ? "." : folder) / name;
    if (::access(program.c_str(), X_OK) == 0 && fs::is_regular_file(program)) return program;
  }
  throw std::runtime_error("there is no program '" + name + "' in PATH");
}

template <class T>
std::optional<T> read_at(std::istream& file, std::uint64_t offset) {
  T value{};
  file.clear();
  file.seekg(static_cast<std::streamoff>(offset));
  if (!file.read(reinterpret_cast<char*>(&value), sizeof value)) return std::nullopt;
  return value;
}

bool has_note_from_go(std::istream& file, const Elf64_Phdr& notes) {
  const auto padded = [](std::uint64_t size) { return (size + 3) / 4 * 4; };
  for (std::uint64_t at = notes.p_offset; at - notes.p_offset < notes.p_filesz;) {
    const std::optional<Elf64_Nhdr> note = read_at<Elf64_Nhdr>(file, at);
    if (!note) break;
    at += sizeof(Elf64_Nhdr);
    if (read_at<std::array<char, 4>>(file, at) == std::array<char, 4>{'G', 'o'}) return true;
    at += padded(note->n_namesz) + padded(note->n_descsz);
  }
  return false;
}

/// Why a preloaded library would not see the program's connections, or nothing. A script is taken
/// on trust.
std::optional<std::string> obstacle_in(const fs::path& program) {
  std::ifstream file(program, std::ios::binary);
  const std::optional<Elf64_Ehdr> head = read_at<Elf64_Ehdr>(file, 0);
  if (!head || std::memcmp(head->e_ident, ELFMAG, SELFMAG) != 0) return std::nullopt;
  if (head->e_ident[EI_CLASS] != ELFCLASS64) return "it is a 32-bit program";
  if ((fs::status(program).permissions() & (fs::perms::set_uid | fs::perms::set_gid)) !=
      fs::perms::none) {
    return "it is set-user-ID or set-group-ID";
  }
  if (::getxattr(program.c_str(), "security.capability", nullptr, 0) > 0) {
    return "it has file capabilities";
  }
  bool is_dynamic = false;
  for (unsigned index = 0; index < head->e_phnum; ++index) {
    const auto segment = read_at<Elf64_Phdr>(file, head->e_phoff + (index * sizeof(Elf64_Phdr)));
    if (!segment) return std::nullopt;  // `execvp` will say that the file is damaged.
    is_dynamic = is_dynamic || segment->p_type == PT_INTERP;
    if (segment->p_type == PT_NOTE && has_note_from_go(file, *segment)) {
      return "it is a Go program, which makes system calls without the C library";
    }
  }
  if (!is_dynamic) return "it is statically linked";
  return std::nullopt;
}

void set_variable(const char* name, const std::optional<std::string>& value) {
  if ((value ? ::setenv(name, value->c_str(), 1) : ::unsetenv(name)) == 0) return;
  throw std::system_error(errno, std::system_category(), std::string("cannot set ") + name);
}

void run(const arguments& given, std::vector<std::string>& command) {
  const fs::path program = find_program(command.front());
  if (const std::optional<std::string> obstacle = obstacle_in(program)) {
    throw std::runtime_error("cannot carry the connections of " + program.string() + ": " +
                             *obstacle + ". Use `usbrdma tunnel` for it.");
  }
  // A bad key is reported now, and a good one is found again wherever the program goes.
  std::optional<std::string> key;
  if (const char* named = std::getenv("USBRDMA_KEY_FILE")) {
    ur::auth::key_from_environment();
    set_variable("USBRDMA_KEY_FILE", key = fs::absolute(named));
  } else if (engine_options(given.no_key).authenticator) {
    key = ur::auth::default_key_path();
  }
  set_variable(exec_settings::key_variable, key);

  const char* others = std::getenv("LD_PRELOAD");
  const std::string library = find_library();
  set_variable("LD_PRELOAD", others != nullptr ? others + (":" + library) : library);
  set_variable(exec_settings::ports_variable, given.ports);
  set_variable(exec_settings::no_key_variable,
               given.no_key ? std::optional<std::string>("1") : std::nullopt);
  // llama.cpp would move to one RDMA port of its own choice, and leave the socket.
  set_variable("GGML_RPC_NO_RDMA", "1");
  set_variable("GGML_RDMA_DEV", "none");  // For builds that lack that switch.

  std::vector<char*> words;
  for (std::string& word : command) words.push_back(word.data());
  words.push_back(nullptr);
  ::execvp(program.c_str(), words.data());
  throw std::system_error(errno, std::system_category(), "cannot run " + program.string());
}

std::string check_ports(const std::string& list) {
  try {
    const exec_settings::port_list parsed(list);
    return {};
  } catch (const std::invalid_argument& mistake) {
    return mistake.what();
  }
}

constexpr const char* more_help = R"(Example:
  worker$ usbrdma exec -- rpc-server --host 0.0.0.0
  head$   usbrdma exec -- llama-server -m model.gguf --rpc worker:50052)";

}  // namespace
}  // namespace cli::exec

void cli::add_exec_command(CLI::App& app) {
  const auto given = std::make_shared<exec::arguments>();
  CLI::App& command =
      *app.add_subcommand("exec", "Run a program with its TCP connections on the channel");
  command.footer(exec::more_help);
  command.add_option("--ports", given->ports, "The ports to carry, and ranges of them")
      ->type_name("LIST")
      ->capture_default_str()
      ->check(CLI::Validator(exec::check_ports, ""));
  add_no_key_flag(command, given->no_key);
  run_with_program(command, [given](std::vector<std::string> words) { exec::run(*given, words); });
}
