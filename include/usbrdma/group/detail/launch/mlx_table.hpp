#pragma once

// The two files that mlx.launch hands to a rank: a device matrix and a list of ring addresses. Both
// are a JSON array of rows, so a reader for just that spares every program a JSON library.

#include <fcntl.h>

#include <algorithm>
#include <charconv>
#include <string>
#include <string_view>
#include <vector>

#include <usbrdma/core/error.hpp>
#include <usbrdma/io/detail/descriptor.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// `null` is an empty list, and a plain string is a list of one.
using mlx_cell = std::vector<std::string>;
using mlx_row = std::vector<mlx_cell>;
using mlx_table = std::vector<mlx_row>;

class mlx_table_parser {
 public:
  /// `origin` starts each error message.
  mlx_table_parser(std::string_view text, std::string_view origin) : text_(text), origin_(origin) {}

  /// A blank text is a table with no rows.
  mlx_table parse() {
    if (text_.find('\0') != std::string_view::npos) fail("this is not UTF-8 text: save it as that");
    take("\xef\xbb\xbf");
    mlx_table table;
    if (at_end()) return table;
    if (text_[position_] == '{') fail("expected an array of rows, but this is an object");
    list([&] {
      mlx_row& row = table.emplace_back();
      list([&] { row.push_back(cell()); });
    });
    if (!at_end()) expected("the end of the file");
    return table;
  }

 private:
  template <class ReadItem>
  void list(ReadItem read_item) {
    if (!take("[")) expected("'['");
    if (take("]")) return;
    do {
      if (take("]")) fail("JSON allows no comma after the last item of a list");
      read_item();
    } while (take(","));
    if (!take("]")) expected("',' or ']'");
  }

  mlx_cell cell() {
    mlx_cell names;
    if (take("null")) return names;
    if (!at_end() && text_[position_] == '[') {
      list([&] { names.push_back(string()); });
    } else {
      names.push_back(string());
    }
    return names;
  }

  std::string string() {
    if (!take("\"")) expected("a string in double quotes");
    std::string result;
    while (position_ < text_.size() && text_[position_] != '\n') {
      const char letter = text_[position_++];
      if (letter == '"') return result;
      result += letter == '\\' ? escape() : letter;
    }
    fail("a string has no closing quote");
  }

  // Device names and addresses are printable ASCII, so no other escape can be meant.
  char escape() {
    const std::string_view rest = text_.substr(position_, 5);
    if (rest.starts_with('"') || rest.starts_with('\\') || rest.starts_with('/')) {
      return text_[position_++];
    }
    unsigned code = 0;
    const bool is_unicode =
        rest.size() == 5 && rest.starts_with('u') &&
        std::from_chars(rest.data() + 1, rest.data() + 5, code, 16).ptr == rest.data() + 5;
    if (!is_unicode || code < 0x20 || code > 0x7e) fail("an escape is not printable ASCII");
    position_ += 5;
    return static_cast<char>(code);
  }

  bool at_end() {
    position_ = std::min(text_.find_first_not_of(" \t\r\n", position_), text_.size());
    return position_ == text_.size();
  }

  bool take(std::string_view token) {
    if (at_end() || !text_.substr(position_).starts_with(token)) return false;
    position_ += token.size();
    return true;
  }

  [[noreturn]] void expected(std::string_view what) {
    if (at_end()) fail(concat("expected ", what, ", but the file ends"));
    const std::string_view rest = text_.substr(position_, 16);
    if (rest.starts_with('/') || rest.starts_with('#')) fail("JSON allows no comments");
    fail(concat("expected ", what, " at ", quote(rest.substr(0, rest.find_first_of("\r\n")))));
  }

  [[noreturn]] void fail(std::string_view why) const {
    const auto line = 1 + std::count(text_.begin(), text_.begin() + position_, '\n');
    throw error(errc::invalid_argument, concat(origin_, ", line ", line, ": ", why));
  }

  std::string_view text_;
  std::string_view origin_;
  std::size_t position_ = 0;
};

inline mlx_table read_mlx_table(const std::string& path, std::string_view origin) {
  constexpr std::size_t max_bytes = std::size_t{16} << 20;
  const descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) throw system_failure(errno, origin);
  const std::string text = read_to_end(file, max_bytes, origin);
  if (text.size() <= max_bytes) return mlx_table_parser(text, origin).parse();
  throw error(errc::limit_exceeded, concat(origin, ": the file is larger than 16 MiB"));
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
