#pragma once

// Joins, quotes, splits and parses strings.

#include <array>
#include <charconv>
#include <chrono>
#include <concepts>
#include <cstdint>
#include <cstdio>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <usbrdma/version.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// An argument of `concat`: a string, an integer or a duration. Erasing its type leaves a call site
/// almost no code, and the library has hundreds of them.
class text_part {
 public:
  explicit text_part(std::string_view text) noexcept : text_(text) {}

  explicit text_part(std::chrono::nanoseconds time) noexcept
      : kind_(kind::duration), bits_(static_cast<std::uint64_t>(time.count())) {}

  template <std::integral T>
  explicit text_part(T number) noexcept
      : kind_(std::is_signed_v<T> ? kind::signed_number : kind::unsigned_number),
        bits_(static_cast<std::uint64_t>(+number)) {}

  [[gnu::noinline]] static std::string join(std::initializer_list<text_part> parts) {
    std::string text;
    for (const text_part& part : parts) part.append_to(text);
    return text;
  }

 private:
  enum class kind : std::uint8_t { text, signed_number, unsigned_number, duration };

  void append_to(std::string& text) const {
    const auto number = static_cast<std::int64_t>(bits_);
    switch (kind_) {
      case kind::text: text += text_; return;
      case kind::signed_number: text += std::to_string(number); return;
      case kind::unsigned_number: text += std::to_string(bits_); return;
      case kind::duration: break;
    }
    const double seconds = std::chrono::duration<double>(std::chrono::nanoseconds(number)).count();
    std::array<char, 32> digits{};
    const int length = seconds < 1
                           ? std::snprintf(digits.data(), digits.size(), "%g ms", seconds * 1e3)
                           : std::snprintf(digits.data(), digits.size(), "%g s", seconds);
    if (length > 0) text += digits.data();
  }

  kind kind_ = kind::text;
  std::uint64_t bits_ = 0;
  std::string_view text_;
};

/// Joins strings, integers and durations into a message.
///
/// It is not `cold`, because calls that succeed use it too. GCC would then optimise the user's code
/// after such a call for size.
template <class... Parts>
std::string concat(const Parts&... parts) {
  return text_part::join({text_part(parts)...});
}

/// Escapes control characters, so that text from a user or a peer cannot forge a log line.
[[gnu::noinline]] inline std::string printable(std::string_view text) {
  constexpr std::string_view hex = "0123456789abcdef";
  std::string result;
  for (const char letter : text) {
    const auto code = static_cast<unsigned char>(letter);
    if (code >= 0x20 && code != 0x7f) {
      result += letter;
    } else {
      result += {'\\', 'x', hex[code >> 4], hex[code & 15]};
    }
  }
  return result;
}

inline std::string quote(std::string_view text) { return concat("\"", printable(text), "\""); }

inline std::string_view trim(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  const std::size_t first = text.find_first_not_of(blanks);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(blanks) - first + 1);
}

/// The trimmed items of a list, empty ones included.
inline std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> items;
  for (;;) {
    const std::size_t end = text.find(separator);
    items.push_back(trim(text.substr(0, end)));
    if (end == std::string_view::npos) return items;
    text.remove_prefix(end + 1);
  }
}

/// The decimal number that is the whole of `text`, if it fits.
template <std::integral T>
std::optional<T> parse_number(std::string_view text) {
  T number{};
  const char* last = text.data() + text.size();
  const std::from_chars_result parsed = std::from_chars(text.data(), last, number);
  if (parsed.ec != std::errc{} || parsed.ptr != last) return std::nullopt;
  return number;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
