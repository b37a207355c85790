// What the checks of `usbrdma doctor` look at, and what they write down.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

namespace cli::doctor {

using path = std::filesystem::path;

enum class severity {
  ok,
  warning,  ///< It works, but worse than it could.
  error,    ///< Something that the machine has cannot be used.
};

struct finding {
  severity level;
  std::string check;  ///< A name that scripts can rely on.
  std::string subject;
  std::string message;
  std::string fix;
};

inline std::string trimmed(const std::string& text) {
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string::npos) return {};
  return text.substr(first, text.find_last_not_of(" \t\r\n") - first + 1);
}

/// The whole number that `text` starts with.
inline std::optional<long> leading_number(std::string_view text) {
  long number = 0;
  if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc{}) return {};
  return number;
}

/// Paths are relative to the root of the machine, and anything unreadable counts as empty.
class examination {
 public:
  explicit examination(path root) : root_(std::move(root)) {}

  /// Whether the files describe the running system, so that it can be asked as well.
  bool live() const { return root_ == "/"; }

  path full(const path& file) const { return root_ / file; }

  bool exists(const path& file) const {
    std::error_code ignored;
    return std::filesystem::exists(full(file), ignored);
  }

  std::string read(const path& file) const {
    std::string text(65536, '\0');
    std::ifstream stream(full(file));
    stream.read(text.data(), std::ssize(text));
    text.resize(static_cast<std::size_t>(stream.gcount()));
    return trimmed(text);
  }

  std::optional<long> number(const path& file) const { return leading_number(read(file)); }

  /// The rest of the line that starts with `label`.
  std::string field(const path& file, std::string_view label) const {
    std::istringstream lines(read(file));
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with(label)) return trimmed(line.substr(label.size()));
    }
    return {};
  }

  /// The last part of a link's target.
  std::string link(const path& file) const {
    std::error_code ignored;
    return std::filesystem::read_symlink(full(file), ignored).filename();
  }

  std::vector<std::string> list(const path& folder, std::string_view prefix = "") const {
    std::vector<std::string> names;
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator(full(folder), ignored)) {
      std::string name = entry.path().filename();
      if (name.starts_with(prefix)) names.push_back(std::move(name));
    }
    std::ranges::sort(names, [](const std::string& left, const std::string& right) {
      return ::strverscmp(left.c_str(), right.c_str()) < 0;
    });
    return names;
  }

  void ok(const char* check, const std::string& subject, const std::string& message) {
    findings_.push_back({severity::ok, check, subject, message, ""});
  }

  void warning(const char* check, const std::string& subject, const std::string& message,
               const std::string& fix) {
    findings_.push_back({severity::warning, check, subject, message, fix});
  }

  void error(const char* check, const std::string& subject, const std::string& message,
             const std::string& fix) {
    findings_.push_back({severity::error, check, subject, message, fix});
  }

  const std::vector<finding>& findings() const { return findings_; }

 private:
  path root_;
  std::vector<finding> findings_;
};

inline const path rdma_devices = "sys/class/infiniband";
inline const path interfaces = "sys/class/net";
inline const path usb4_driver = "sys/module/thunderbolt_ibverbs";
inline const path usb4_debugfs = "sys/kernel/debug/thunderbolt_ibverbs";

void check_system(examination& machine);
void check_idle_states(examination& machine);
void check_key(examination& machine);
void check_lane_choice(examination& machine);
void check_interfaces(examination& machine);
void check_shared_subnets(examination& machine);
void check_rdma(examination& machine);
void check_thunderbolt(examination& machine);

}  // namespace cli::doctor
