#pragma once

// The process-wide log: its level and its sink.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/core/detail/functional.hpp>
#include <usbrdma/core/detail/text.hpp>
#include <usbrdma/core/error.hpp>

namespace usbrdma::inline USBRDMA_ABI {

enum class log_level { error, warn, info, debug };

/// Takes one line, without its line end. It may be called on any thread, one call at a time.
///
/// It may call `set_log_sink`. A line that is logged from inside it goes to standard error.
using log_sink = std::function<void(log_level, std::string_view)>;

namespace detail {

/// The value of an environment variable. An empty one counts as unset.
inline std::optional<std::string_view> variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): we never set any.
  if (value == nullptr || trim(value).empty()) return std::nullopt;
  return trim(value);
}

class logger {
 public:
  // Default visibility gives shared libraries that are built with hidden visibility one logger.
  [[gnu::visibility("default")]] static logger& instance() {
    static auto* const only = new logger;  // Never destroyed, so that destructors may log.
    return *only;
  }

  /// Obeys USBRDMA_LOG, unless the program chose a level itself.
  void read_environment() {
    const std::optional<std::string_view> value = variable("USBRDMA_LOG");
    if (!value || chosen_) return;
    const auto* found = std::find(names.begin(), names.end(), *value);
    if (found == names.end()) {
      throw error(errc::invalid_argument,
                  concat("USBRDMA_LOG is ", quote(*value), ": use error, warn, info or debug"));
    }
    level_ = static_cast<log_level>(found - names.begin());
  }

  void choose(log_level level) {
    chosen_ = true;
    level_ = level;
  }

  void redirect(log_sink sink) {
    // Declared before the lock, so that the old sink is destroyed after it has been released.
    std::shared_ptr<log_sink> other = sink ? std::make_shared<log_sink>(std::move(sink)) : nullptr;
    const std::lock_guard lock(mutex_);
    sink_.swap(other);
  }

  bool wants(log_level level) const { return level <= level_.load(std::memory_order_relaxed); }

  void write(log_level level, std::string_view message) {
    const std::string line = printable(message);
    const std::lock_guard lock(mutex_);
    if (sink_ && !in_sink_) return call_sink(level, line);
    const char* name = names.at(static_cast<std::size_t>(level));
    static_cast<void>(std::fprintf(stderr, "usbrdma %s: %s\n", name, line.c_str()));
  }

  [[gnu::noinline]] bool record_if_new(const std::string& message) {
    const std::lock_guard lock(mutex_);
    if (announced_.size() >= max_announcements) return false;
    if (std::find(announced_.begin(), announced_.end(), message) != announced_.end()) return false;
    announced_.push_back(message);
    return true;
  }

 private:
  static constexpr std::array<const char*, 4> names{"error", "warn", "info", "debug"};
  static constexpr std::size_t max_announcements = 256;

  void call_sink(log_level level, std::string_view line) {
    const std::shared_ptr<log_sink> sink = sink_;  // The sink may replace itself.
    in_sink_ = true;
    try {
      (*sink)(level, line);
    } catch (...) {
      in_sink_ = false;
      throw;
    }
    in_sink_ = false;
  }

  std::atomic<log_level> level_ = log_level::warn;
  std::atomic<bool> chosen_ = false;
  std::recursive_mutex mutex_;  // Held while the sink runs, and the sink may call the logger.
  std::shared_ptr<log_sink> sink_;
  bool in_sink_ = false;
  std::vector<std::string> announced_;
};

[[gnu::noinline]] inline void log_parts(log_level level, std::initializer_list<text_part> parts) {
  if (logger::instance().wants(level)) logger::instance().write(level, text_part::join(parts));
}

template <class... Parts>
void log(log_level level, const Parts&... parts) {
  log_parts(level, {text_part(parts)...});
}

/// Logs `what`, and the message of the exception that is being handled, which may be of any type.
[[gnu::cold]] inline void log_exception(log_level level, std::string_view what) {
  try {
    throw;
  } catch (const std::exception& failure) {
    log(level, what, ": ", failure.what());
  } catch (...) {
    log(level, what, " something that is not a std::exception");
  }
}

/// Warns of a fallback, once in the life of the process.
template <class... Parts>
void announce(const Parts&... parts) {
  const std::string message = concat(parts...);
  if (logger::instance().record_if_new(message)) log(log_level::warn, message);
}

}  // namespace detail

/// Sets how much the whole process logs, whatever USBRDMA_LOG says.
inline void set_log_level(log_level level) { detail::logger::instance().choose(level); }

/// Sends the log of the whole process to `sink`, which must not throw. An empty one restores
/// standard error.
inline void set_log_sink(log_sink sink) { detail::logger::instance().redirect(std::move(sink)); }

}  // namespace usbrdma::inline USBRDMA_ABI
