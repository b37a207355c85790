// What `usbrdma bench` prints: a table of lanes, and a summary as text or JSON.
#pragma once

#include <algorithm>
#include <array>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "../lane_json.hpp"
#include "../units.hpp"
#include "client.hpp"

namespace cli::bench {

inline constexpr std::array operation_names{"send", "write", "read", "pingpong", "rate"};

inline const char* name_of(operation op) {
  return operation_names.at(static_cast<std::size_t>(op));
}

inline std::string name_of(ur::lane_state state) { return std::string(to_string(state)); }

/// The lanes `now`, counting only the bytes since `before`.
inline std::vector<ur::lane_info> since(const std::vector<ur::lane_info>& before,
                                        std::vector<ur::lane_info> now) {
  for (ur::lane_info& lane : now) {
    const auto earlier = std::ranges::find(before, lane.name, &ur::lane_info::name);
    if (earlier == before.end()) continue;
    lane.bytes_sent -= earlier->bytes_sent;
    lane.bytes_received -= earlier->bytes_received;
  }
  return now;
}

/// A heading, and a line for each lane.
inline std::string lane_table(const std::vector<ur::lane_info>& lanes, seconds elapsed) {
  constexpr double bar_width = 24;
  const auto bytes_of = [](const ur::lane_info& lane) {
    return static_cast<double>(lane.bytes_sent + lane.bytes_received);
  };
  double total = 0;
  for (const ur::lane_info& lane : lanes) total += bytes_of(lane);

  std::string table =
      format("%-18s %-5s %12s %10s %6s\n", "lane", "state", "rate", "recoveries", "share");
  for (const ur::lane_info& lane : lanes) {
    const double share = bytes_of(lane) / std::max(total, 1.0);
    const std::string bar(static_cast<std::size_t>(std::lround(share * bar_width)), '#');
    table +=
        format("%-18s %-5s %12s %10s %5.1f%% %s\n", printable(lane.name).c_str(),
               name_of(lane.state).c_str(), format_rate(bytes_of(lane) / elapsed.count()).c_str(),
               std::to_string(lane.recoveries).c_str(), share * 100, bar.c_str());
  }
  return table;
}

/// Text on a terminal that each `show` replaces, and that is gone at the end.
class live_text {
 public:
  live_text() = default;
  live_text(const live_text&) = delete;
  live_text& operator=(const live_text&) = delete;
  ~live_text() { show(""); }

  void show(const std::string& text) {
    if (lines_ > 0) std::fprintf(stderr, "\033[%tdF\033[J", lines_);
    std::fputs(text.c_str(), stderr);
    lines_ = std::ranges::count(text, '\n');
  }

 private:
  std::ptrdiff_t lines_ = 0;
};

struct outcome {
  plan work;
  std::string peer;
  measurement timed;
  std::vector<ur::lane_info> lanes;

  double per_second(std::uint64_t count) const {
    return static_cast<double>(count) / timed.elapsed.count();
  }
};

inline std::string as_text(const outcome& run) {
  const auto percentile = [&](double percent) {
    return format_seconds(run.timed.times.percentile(percent).count());
  };
  return format("%s with %s: %s, %u at a time\n\n", name_of(run.work.op),
                printable(run.peer).c_str(), format_size(run.work.size).c_str(), run.work.depth) +
         lane_table(run.lanes, run.timed.elapsed) +
         format("\n%s, %.0f operations a second\n",
                format_rate(run.per_second(run.timed.bytes)).c_str(),
                run.per_second(run.timed.operations)) +
         format("%s: p50 %s, p99 %s\n", run.work.op == operation::pingpong ? "one way" : "each",
                percentile(50).c_str(), percentile(99).c_str()) +
         format("%s in %s, verified\n", format_size(run.timed.bytes).c_str(),
                format_seconds(run.timed.elapsed.count()).c_str());
}

inline std::string as_json(const outcome& run) {
  using json = nlohmann::ordered_json;
  json lanes = json::array();
  for (const ur::lane_info& lane : run.lanes) {
    lanes.push_back(
        lane_json(lane, run.per_second(lane.bytes_sent), run.per_second(lane.bytes_received)));
  }
  const json report{{"version", 1},
                    {"op", name_of(run.work.op)},
                    {"peer", run.peer},
                    {"size", run.work.size},
                    {"depth", run.work.depth},
                    {"seconds", run.timed.elapsed.count()},
                    {"operations", run.timed.operations},
                    {"bytes", run.timed.bytes},
                    {"operations_per_second", run.per_second(run.timed.operations)},
                    {"bits_per_second", run.per_second(run.timed.bytes) * 8},
                    {"p50_microseconds", run.timed.times.percentile(50).count() * 1e6},
                    {"p99_microseconds", run.timed.times.percentile(99).count() * 1e6},
                    {"lanes", lanes}};
  // A peer's name need not be UTF-8.
  return report.dump(2, ' ', /*ensure_ascii=*/true, json::error_handler_t::replace) + "\n";
}

}  // namespace cli::bench
