#pragma once

#include <mutex>
#include <string>
#include <string_view>

#include "support/test.hpp"

namespace test {

/// Collects what the library logs, for as long as it lives.
class log_capture {
 public:
  log_capture() {
    ur::set_log_sink([this](ur::log_level, std::string_view line) {
      const std::lock_guard lock(mutex_);
      text_.append(line).append("\n");
    });
  }

  log_capture(const log_capture&) = delete;
  log_capture& operator=(const log_capture&) = delete;
  ~log_capture() { ur::set_log_sink({}); }

  bool has(std::string_view words) { return count(words) > 0; }

  std::size_t count(std::string_view words) {
    const std::lock_guard lock(mutex_);
    std::size_t found = 0;
    for (auto at = text_.find(words); at != std::string::npos; at = text_.find(words, at + 1))
      ++found;
    return found;
  }

 private:
  std::mutex mutex_;
  std::string text_;
};

}  // namespace test
