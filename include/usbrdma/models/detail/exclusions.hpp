#pragma once

// The patterns of `transfer_options::exclude`.

#include <fnmatch.h>

#include <algorithm>
#include <string>
#include <vector>

#include <usbrdma/core/detail/record.hpp>
#include <usbrdma/models/detail/names.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

class exclusions {
 public:
  exclusions() = default;

  explicit exclusions(std::vector<std::string> patterns) : patterns_(std::move(patterns)) {
    if (patterns_.size() > max_patterns) {
      throw error(errc::limit_exceeded, concat("at most ", max_patterns, " patterns can exclude"));
    }
    for (const std::string& each : patterns_) {
      if (each.find_first_not_of('/') != std::string::npos && each.size() <= longest) continue;
      throw error(errc::invalid_argument,
                  concat("cannot exclude ", quote(each), ": a pattern matches a name, and has at ",
                         "most ", longest, " bytes"));
    }
    std::ranges::sort(patterns_);  // Their order means nothing.
  }

  bool operator==(const exclusions&) const = default;
  bool empty() const noexcept { return patterns_.empty(); }

  /// Looks only at `name` itself, and not at the folders that it is in.
  bool match(const std::string& name, bool is_folder) const {
    return std::ranges::any_of(
        patterns_, [&](const std::string& each) { return matches(each, name, is_folder); });
  }

  void write(record_writer& out) const {
    out.put(static_cast<std::uint32_t>(patterns_.size()));
    for (const std::string& each : patterns_) out.put(each);
  }

  static exclusions read(record_reader& in) {
    std::vector<std::string> patterns(in.get<std::uint32_t>("number of patterns", max_patterns));
    for (std::string& each : patterns) each = in.get_text("pattern", longest);
    return exclusions(std::move(patterns));
  }

 private:
  static constexpr std::uint32_t max_patterns = 100;
  static constexpr std::size_t longest = 255;

  static bool matches(std::string pattern, const std::string& name, bool is_folder) {
    if (pattern.ends_with('/') && !is_folder) return false;
    pattern.erase(pattern.find_last_not_of('/') + 1);
    const std::size_t anchor = pattern.starts_with("./") ? 2 : pattern.starts_with('/') ? 1 : 0;
    for (std::size_t start = 0;; ++start) {
      if (::fnmatch(pattern.c_str() + anchor, name.c_str() + start, FNM_PATHNAME) == 0) return true;
      start = name.find('/', start);
      if (anchor > 0 || start == std::string::npos) return false;
    }
  }

  std::vector<std::string> patterns_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
