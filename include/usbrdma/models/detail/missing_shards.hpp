#pragma once

// Warns of the shards that an interrupted download leaves a folder without.

#include <charconv>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include <usbrdma/models/detail/manifest.hpp>
#include <usbrdma/models/detail/uncached_file.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

/// Reads the file names from `{..., "weight_map": {"TENSOR": "FILE", ...}}`. A reader for just that
/// spares every program a JSON library.
class weight_map_reader {
 public:
  explicit weight_map_reader(std::string_view text) : rest_(text) {}

  /// Throws `errc::corrupt_data` unless there is a whole map.
  std::set<std::string> files() && {
    constexpr std::string_view key = "\"weight_map\"";
    const std::size_t start = rest_.find(key);
    if (start == std::string_view::npos) throw malformed();
    rest_.remove_prefix(start + key.size());
    expect(':');
    expect('{');
    std::set<std::string> names;
    if (take('}')) return names;
    do {
      string();
      expect(':');
      names.insert(string());
    } while (take(','));
    expect('}');
    return names;
  }

 private:
  static error malformed() { return {errc::corrupt_data, "it has no whole \"weight_map\""}; }

  char next() {
    if (rest_.empty()) throw malformed();
    return std::exchange(rest_, rest_.substr(1)).front();
  }

  bool take(char token) {
    rest_ = trim(rest_);
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  void expect(char token) {
    if (!take(token)) throw malformed();
  }

  std::string string() {
    expect('"');
    std::string text;
    for (char letter = next(); letter != '"'; letter = next()) {
      if (letter == '\\') {
        append_escape(text);
      } else {
        text += letter;
      }
    }
    return text;
  }

  void append_escape(std::string& text) {
    const char letter = next();
    if (letter != 'u') {
      const std::size_t which = std::string_view("\"\\/bfnrt").find(letter);
      if (which == std::string_view::npos) throw malformed();
      text += "\"\\/\b\f\n\r\t"[which];
      return;
    }
    unsigned code = code_unit();
    if (code >> 10 == 0x36 && rest_.starts_with("\\u")) {  // A surrogate pair.
      rest_.remove_prefix(2);
      code = 0x10000 + ((code & 0x3ff) << 10) + (code_unit() & 0x3ff);
    }
    int more = int{code >= 0x80} + int{code >= 0x800} + int{code >= 0x10000};
    text += static_cast<char>((more == 0 ? 0 : 0xff80U >> more) | (code >> (6 * more)));
    while (more-- > 0) text += static_cast<char>(0x80 | ((code >> (6 * more)) & 0x3f));
  }

  unsigned code_unit() {
    unsigned code = 0;
    const char* first = rest_.data();
    if (rest_.size() < 4 || std::from_chars(first, first + 4, code, 16).ptr != first + 4) {
      throw malformed();
    }
    rest_.remove_prefix(4);
    return code;
  }

  std::string_view rest_;
};

/// `wanted` are the names that the file `asking` of the model in `folder` needs beside it.
inline void warn_if_absent(const fs::path& folder, const manifest& list, const fs::path& asking,
                           const std::set<std::string>& wanted) {
  constexpr std::size_t most_named = 20;
  std::size_t count = 0;
  std::string names;
  for (const std::string& each : wanted) {
    if (list.find((asking.parent_path() / each).lexically_normal().native()) != nullptr) continue;
    if (++count <= most_named) names += concat(count > 1 ? ", " : "", quote(each));
  }
  if (count > most_named) names += concat(" and ", count - most_named, " more");
  if (count == 0) return;
  log(log_level::warn, "the model is incomplete: ", quote_path(folder / asking), " needs ", names);
}

/// Checks every split GGUF and safetensors index of `list`, whose files are in `folder`. It blocks.
inline void warn_of_missing_shards(const fs::path& folder, const manifest& list) {
  constexpr std::size_t longest_index = 100 << 20;
  if (!list.is_folder()) return;  // A shard that was named comes with all the others.
  std::set<std::string> checked;
  for (const entry& each : list.entries) {
    if (each.is_folder()) continue;
    const fs::path name = each.name;
    std::set<std::string> wanted;
    if (const std::optional<shard_name> shard = shard_name::parse(name.filename().native())) {
      if (!checked.insert(name.parent_path() / shard->sibling(1)).second) continue;
      for (unsigned number = 1; number <= shard->count; ++number) {
        wanted.insert(shard->sibling(number));
      }
    } else if (each.name.ends_with(".json") &&
               name.filename().native().find(".safetensors.index.") != std::string::npos) {
      try {
        wanted = weight_map_reader(read_small_file(folder / name, longest_index)).files();
      } catch (const error& fault) {
        log(log_level::warn, "cannot check the shards of ", quote_path(folder / name), ": ",
            fault.what());
      }
    }
    warn_if_absent(folder, list, name, wanted);
  }
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
