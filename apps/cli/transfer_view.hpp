// What the commands that move models share: their options, and what they show of a transfer.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cmath>
#include <cstdio>
#include <deque>
#include <nlohmann/json.hpp>
#include <string>

#include <usbrdma/models/transfer.hpp>

#include "commands.hpp"
#include "units.hpp"

namespace cli {

/// A bar on a terminal's standard error. Anywhere else it is a line now and then, if `logged`.
class progress_bar {
 public:
  explicit progress_bar(bool logged) : shown_(on_terminal_ || logged) {}
  progress_bar(const progress_bar&) = delete;
  progress_bar& operator=(const progress_bar&) = delete;

  ~progress_bar() {
    if (on_terminal_ && samples_.size() > 1) std::fputs("\r\033[K", stderr);
  }

  void update(std::uint64_t done, std::uint64_t total) {
    using namespace std::chrono_literals;
    const sample now{std::chrono::steady_clock::now(), done};
    if (samples_.empty()) samples_.push_back(now);
    if (!shown_ || now.time - samples_.back().time < (on_terminal_ ? 100ms : 10s)) return;
    // Only the recent past counts: checking what is here goes faster than fetching the rest.
    while (samples_.size() > 1 && now.time - samples_[1].time > 3s) samples_.pop_front();
    const std::chrono::duration<double> span = now.time - samples_.front().time;
    const double rate = static_cast<double>(done - samples_.front().done) / span.count();
    samples_.push_back(now);
    std::fprintf(stderr, on_terminal_ ? "\r%s\033[K" : "%s\n", line(done, total, rate).c_str());
  }

 private:
  struct sample {
    std::chrono::steady_clock::time_point time;
    std::uint64_t done;
  };

  static std::string line(std::uint64_t done, std::uint64_t total, double rate) {
    constexpr std::size_t width = 20;
    const double share = total == 0 ? 1 : static_cast<double>(done) / static_cast<double>(total);
    std::string bar(static_cast<std::size_t>(share * width), '#');
    bar.resize(width, '-');
    std::string text = format("[%s] %3.0f%% of %s  %s", bar.c_str(), std::floor(share * 100),
                              format_size(total).c_str(), format_rate(rate).c_str());
    if (rate <= 0) return text;
    const double left = std::ceil(static_cast<double>(total - done) / rate);
    return text + format("  %.0f:%02.0f left", std::floor(left / 60), std::fmod(left, 60));
  }

  bool on_terminal_ = ::isatty(STDERR_FILENO) == 1;
  bool shown_;
  std::deque<sample> samples_;
};

inline void add_limit_option(CLI::App& command, std::uint64_t& bytes_per_second) {
  command.add_option("--limit", bytes_per_second, "Move no more than this: 2Gb/s, 100MB/s")
      ->type_name("RATE")
      ->transform(parsed_by(parse_rate));
}

inline void add_exclude_option(CLI::App& command, usbrdma::models::transfer_options& options) {
  command.add_option("--exclude", options.exclude, "Leave out what matches: .git, '*.bin'")
      ->allow_extra_args(false)
      ->type_name("PATTERN");
}

inline void add_follow_links_flag(CLI::App& command, usbrdma::models::transfer_options& options) {
  command.add_flag("--follow-links", options.follow_links, "Accept links that leave the folder");
}

inline CLI::Option* add_cache_option(CLI::App& command, std::string& folder) {
  const auto is_named = [](const std::string& text) { return text.empty() ? "it is empty" : ""; };
  return command.add_option("--cache", folder, "The cache's folder. Else ~/.cache/usbrdma/models")
      ->check(is_named)
      ->type_name("DIR");
}

inline nlohmann::ordered_json to_json(const usbrdma::models::transfer_report& report) {
  return {{"version", 1},
          {"path", report.path.native()},
          {"files", report.files},
          {"bytes", report.bytes},
          {"bytes_received", report.bytes_received},
          {"bytes_sent", report.bytes_sent},
          {"seconds", report.elapsed.count()}};
}

/// On one line, so that the output of several ranks can share a stream. A path need not be UTF-8.
inline void print_json_line(const nlohmann::ordered_json& value) {
  std::puts(value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace).c_str());
}

}  // namespace cli
