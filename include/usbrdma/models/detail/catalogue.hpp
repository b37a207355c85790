#pragma once

// Tells which of the files and folders at a store are models.

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <set>
#include <string>

#include <usbrdma/models/detail/manifest.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

class catalogue {
 public:
  struct model {
    std::uint64_t files = 0;
    std::uint64_t bytes = 0;
    std::set<std::uint64_t> stamps;  ///< So that contents with several names count once.
  };

  /// `all` lists the served folder. The keys are names that `pull` takes.
  static std::map<std::string, model> of(const manifest& all) {
    const catalogue rules(all);
    std::map<std::string, model> found;
    std::set<std::string> tops;
    const auto add = [&found](const std::string& name, const entry& file) {
      model& into = found[name];
      ++into.files;
      if (into.stamps.insert(file.stamp).second) into.bytes += file.size;
    };
    for (const entry& each : all.entries) {
      const std::optional<std::string> name = rules.model_of(each);
      if (!name) continue;
      add(*name, each);
      tops.insert(top_of(each));
    }
    // What holds nothing of a known kind may be a model all the same.
    if (all.find("blobs/.huggingface-shared-blobs") != nullptr) tops.insert("blobs");
    for (const entry& each : all.entries) {
      const std::string top = top_of(each);
      const bool is_clutter =
          top.starts_with('.') || top == "CACHEDIR.TAG" || hugging_face::id_of(top).has_value();
      if (!each.is_folder() && !is_clutter && !tops.contains(top)) add(top, each);
    }
    return found;
  }

 private:
  explicit catalogue(const manifest& all) {
    constexpr std::array marks{"config.json", "model_index.json", "params.json"};
    constexpr std::array weights{".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".onnx", ".npz"};
    for (const entry& each : all.entries) {
      const fs::path name = each.name;
      if (each.is_folder() && hugging_face::is_repository(name)) folders_.insert(name);
      if (each.is_folder()) continue;
      // Loose weights at the top are each a model.
      if (std::ranges::count(marks, name.filename().native()) != 0 ||
          (name.has_parent_path() && std::ranges::count(weights, name.extension().native()) != 0)) {
        folders_.insert(name.parent_path());
      }
    }
  }

  static std::string top_of(const entry& each) { return each.name.substr(0, each.name.find('/')); }

  /// The outermost folder that is a model takes all that is in it.
  std::optional<std::string> model_of(const entry& file) const {
    if (file.is_folder()) return std::nullopt;
    if (folders_.contains({})) return ".";
    if (file.name.starts_with('.')) return std::nullopt;
    if (std::optional<std::string> id = hugging_face::id_of(top_of(file))) {
      if (!file.name.starts_with(top_of(file) + "/snapshots/")) id.reset();
      return id;
    }
    fs::path above;
    for (const fs::path& part : fs::path(file.name).parent_path()) {
      above /= part;
      if (folders_.contains(above)) return above.native();
    }
    if (const std::optional<shard_name> shard = shard_name::parse(file.name)) {
      return shard->sibling(1);
    }
    if (file.name.ends_with(".gguf")) return file.name;
    return std::nullopt;
  }

  std::set<fs::path> folders_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
