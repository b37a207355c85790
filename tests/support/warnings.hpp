#pragma once

#include <algorithm>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "support/test.hpp"

namespace test {

/// Collects the warnings of the whole process for as long as it lasts.
class warnings {
 public:
  warnings() {
    ur::set_log_sink([this](ur::log_level /*level*/, std::string_view line) {
      const std::lock_guard lock(mutex_);
      lines_.emplace_back(line);
    });
  }

  warnings(const warnings&) = delete;
  warnings& operator=(const warnings&) = delete;
  ~warnings() { ur::set_log_sink({}); }

  std::ptrdiff_t count(std::string_view words) {
    const std::lock_guard lock(mutex_);
    return std::ranges::count_if(
        lines_, [words](const std::string& line) { return line.find(words) != std::string::npos; });
  }

 private:
  std::mutex mutex_;
  std::vector<std::string> lines_;
};

}  // namespace test
