// Sizes and rates, as people type and read them.
#pragma once

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

namespace cli {

/// `snprintf` into a string.
template <class... Arguments>
std::string format(const char* pattern, Arguments... arguments) {
  const int length = std::snprintf(nullptr, 0, pattern, arguments...);
  std::string text(static_cast<std::size_t>(std::max(length, 0)), '\0');
  std::snprintf(text.data(), text.size() + 1, pattern, arguments...);
  return text;
}

/// A number, and the rest of the text in lower case.
struct quantity {
  long double number;
  std::string unit;
};

inline std::optional<quantity> split_quantity(std::string_view text) {
  long double number = 0;
  const char* end = text.data() + text.size();
  auto [rest, error] = std::from_chars(text.data(), end, number, std::chars_format::fixed);
  if (error != std::errc{} || !std::isdigit(static_cast<unsigned char>(text.front()))) return {};
  if (rest != end && *rest == ' ') ++rest;
  std::string unit(rest, end);
  for (char& letter : unit) {
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  }
  return quantity{number, unit};
}

/// Reads "4096", "64K", "64KiB" (all 1024s) or "1.5GB" (1000s) as bytes.
inline std::optional<std::uint64_t> to_size(std::string_view text) {
  std::optional<quantity> size = split_quantity(text);
  if (!size) return {};
  if (!size->unit.empty() && size->unit != "b") {
    const std::size_t power = std::string_view("kmgt").find(size->unit.front());
    const std::string suffix = size->unit.substr(1);
    if (power == std::string_view::npos) return {};
    if (!suffix.empty() && suffix != "ib" && suffix != "b") return {};
    for (std::size_t i = 0; i <= power; ++i) size->number *= suffix == "b" ? 1000 : 1024;
  }
  if (size->number >= 0x1p63L) return {};
  return static_cast<std::uint64_t>(std::round(size->number));
}

/// As `to_size`, and throws `std::invalid_argument` where that gives nothing.
inline std::uint64_t parse_size(std::string_view text) {
  if (const std::optional<std::uint64_t> size = to_size(text)) return *size;
  throw std::invalid_argument("'" + std::string(text) +
                              "' is not a size: write 4096, 64KiB, 1.5GB or the like");
}

/// Reads bits ("2gbit", "2 Gb/s", "100Mbps") or bytes ("100MB/s", "1MiB") as bytes a second.
/// "100mb/s" is refused, because people who write no capitals mean either.
inline std::uint64_t parse_rate(std::string_view text) {
  std::string size(text);
  const auto strip = [&size](std::string_view suffix) {
    const bool found = size.ends_with(suffix);
    if (found) size.resize(size.size() - suffix.size());
    return found;
  };
  const bool is_bps = strip("ps");
  if (!is_bps && !strip("/s")) strip("/sec");
  const bool is_spelt_out = strip("bit") || strip("bits");
  if (is_spelt_out) size += 'b';
  const bool in_bits = size.ends_with('b');
  const bool has_capital = size.find_first_of("KMGT") != std::string::npos;
  const bool is_clear = !in_bits || is_spelt_out || is_bps || has_capital || size.ends_with("kb");
  const std::optional<std::uint64_t> rate = to_size(size);
  if (rate && is_clear && *rate >= (in_bits ? 8 : 1)) return in_bits ? *rate / 8 : *rate;
  throw std::invalid_argument("'" + std::string(text) +
                              "' is not a rate: write 2Gb/s, 500Mbps, 100MB/s or the like");
}

/// "64 B", "1.5 MiB".
inline std::string format_size(std::uint64_t bytes) {
  constexpr std::array units{"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto number = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; number >= 1024; ++unit) number /= 1024;
  return format(number >= 100 ? "%.0f %s" : "%.3g %s", number, units.at(unit));
}

/// "7.94 Gb/s", "120.5 Mb/s".
inline std::string format_rate(double bytes_per_second) {
  const double bits = bytes_per_second * 8;
  return bits >= 1e9 ? format("%.2f Gb/s", bits / 1e9) : format("%.1f Mb/s", bits / 1e6);
}

/// "5.21 us", "1.30 ms", "2.00 s".
inline std::string format_seconds(double seconds) {
  if (seconds < 1e-3) return format("%.2f us", seconds * 1e6);
  return seconds < 1 ? format("%.2f ms", seconds * 1e3) : format("%.2f s", seconds);
}

/// `text` with its control characters written as \xNN, so that a peer or a file name cannot
/// command the terminal. Line breaks are kept only if `multiline`.
inline std::string printable(std::string_view text, bool multiline = false) {
  std::string result;
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    const bool plain = (code >= 0x20 && code != 0x7f) || (multiline && letter == '\n');
    result += plain ? std::string(1, letter) : format("\\x%02x", code);
  }
  return result;
}

}  // namespace cli
