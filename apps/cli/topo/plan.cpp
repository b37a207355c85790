#include "plan.hpp"

#include <algorithm>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <stdexcept>

#include "../units.hpp"

namespace cli::topo {
namespace {

class plan_reader {
 public:
  explicit plan_reader(const std::string& path) { plan_.origin = path; }

  plan read() {
    const nlohmann::json file = parse(text());
    if (file.is_object()) {
      if (!file.contains("hosts")) fail("\"hosts\" is missing");
      read_hosts(file["hosts"], "hosts");
      read_backend(file.value("backend", nlohmann::json()));
    } else if (file.is_array() && !file.empty() && file.front().is_array()) {
      for (const auto& row : file) read_row(row, format("[%d]", plan_.size()), file.size());
    } else {
      read_hosts(file, "");
    }
    check_both_ends();
    return plan_;
  }

 private:
  static constexpr std::size_t most_bytes = std::size_t{16} << 20;
  static constexpr std::size_t most_ranks = 256;
  static constexpr int deepest_nesting = 64;

  [[noreturn]] void fail(const std::string& why) const {
    throw std::runtime_error(plan_.origin + ": " + why);
  }

  std::string text() const {
    std::ifstream file(plan_.origin, std::ios::binary);
    std::string all(most_bytes + 1, '\0');
    if (!file || file.read(all.data(), std::ssize(all)).bad()) fail(std::strerror(errno));
    all.resize(static_cast<std::size_t>(file.gcount()));
    if (all.size() > most_bytes) fail("the file is larger than 16 MiB");
    if (all.find('\0') != std::string::npos) fail("this is not UTF-8 text: save it as that");
    if (all.find_first_not_of(" \t\r\n\xef\xbb\xbf") == std::string::npos)
      fail("the file is empty");
    return all;
  }

  nlohmann::json parse(const std::string& text) const {
    using event = nlohmann::json::parse_event_t;
    std::vector<std::set<std::string>> keys;
    const auto watch = [&](int depth, event what, const nlohmann::json& value) {
      if (depth > deepest_nesting) fail("the JSON is nested too deeply");
      if (what == event::object_start) keys.emplace_back();
      if (what == event::object_end) keys.pop_back();
      if (what == event::key && !keys.back().insert(value.get<std::string>()).second) {
        fail(value.dump() + " is given twice in one object");
      }
      return true;
    };
    try {
      return nlohmann::json::parse(text, watch);
    } catch (const nlohmann::json::exception& failure) {
      const std::string what = failure.what();
      fail(
          "not an MLX hostfile or device matrix, which are JSON, with no comments or trailing "
          "commas: " +
          what.substr(what.find("] ") + 2));
    }
  }

  void read_hosts(const nlohmann::json& hosts, const char* name) {
    if (!hosts.is_array() || hosts.empty()) fail("expected a list of at least one host");
    for (const nlohmann::json& host : hosts) {
      const std::string place = format("%s[%d]", name, plan_.size());
      if (!host.is_object() || !host.contains("ssh") || !host["ssh"].is_string()) {
        fail(place + " needs \"ssh\" with the name of the host");
      }
      plan_.hosts.push_back(host["ssh"]);
      nlohmann::json row = host.value("rdma", nlohmann::json());
      if (row.empty()) row = nlohmann::json::array_t(hosts.size());
      read_row(row, place + ".rdma", hosts.size());
    }
  }

  void read_backend(const nlohmann::json& backend) {
    if (backend == "ring" || backend == "jaccl-ring") {
      plan_.links = shape::ring;
      plan_.allows_lan = backend == "ring";
    } else if (!backend.is_null() && !backend.is_string()) {
      fail("\"backend\" is not a string");
    }
  }

  void read_row(const nlohmann::json& row, const std::string& place, std::size_t size) {
    if (size > most_ranks) fail(format("%zu ranks are more than a group's %zu", size, most_ranks));
    if (!row.is_array() || row.size() != size) {
      fail(place + format(" must be a list with one entry for each of the %zu ranks", size));
    }
    auto& cells = plan_.ports.emplace_back();
    for (const nlohmann::json& cell : row) {
      const std::string here = place + format("[%zu]", cells.size());
      std::vector<std::string>& names = cells.emplace_back();
      // A plain value iterates as a list of itself, and null as an empty one.
      for (const nlohmann::json& name : cell) {
        if (!name.is_string() || cell.is_object() || !is_device_name(name)) {
          fail(here + " is " + cell.dump().substr(0, 60) +
               ": write null, a device's name, or a list of names");
        }
        names.push_back(name);
      }
      if (cells.size() == plan_.ports.size() && !names.empty()) {
        fail(here + " must be null, since no cable leads from a rank to itself");
      }
    }
  }

  static bool is_device_name(const std::string& name) {
    return !name.empty() &&
           std::ranges::all_of(name, [](char letter) { return letter > ' ' && letter < 0x7f; });
  }

  void check_both_ends() const {
    for (std::size_t i = 0; i < plan_.ports.size(); ++i) {
      for (std::size_t j = 0; j < i; ++j) {
        if (plan_.ports[i][j].size() == plan_.ports[j][i].size()) continue;
        fail(format("rank %zu lists %zu devices that lead to rank %zu, which lists %zu back", j,
                    plan_.ports[j][i].size(), i, plan_.ports[i][j].size()));
      }
    }
  }

  plan plan_;
};

}  // namespace

plan read_plan(const std::string& path) { return plan_reader(path).read(); }

}  // namespace cli::topo
