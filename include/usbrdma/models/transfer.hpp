#pragma once

// The options and the report that all model transfers share.

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include <usbrdma/version.hpp>

namespace usbrdma::inline USBRDMA_ABI::models {

struct transfer_options {
  transfer_options() {}  // NOLINT(modernize-use-equals-default): GCC 12 mishandles aggregates.

  /// The most bytes a second that this process sends, and the most that it receives. Zero is no
  /// limit.
  std::uint64_t rate_limit = 0;
  /// Called on the loop after each mebibyte or file, with the bytes that are known to be right.
  std::function<void(std::uint64_t done, std::uint64_t total)> on_progress;
  /// Shell patterns for what to leave out of a folder, at most 100. One matches the last parts of a
  /// name, or with a leading `/` the whole name. With a trailing `/` it matches only folders.
  std::vector<std::string> exclude;
  /// For `sync` and `serve`: accepts links that lead out of this machine's folder.
  bool follow_links = false;
};

/// What a transfer can wait for.
enum class stage : std::uint8_t { disk, hash, link, rate_limit };

struct transfer_report {
  /// The model's folder on this machine, or the file that was named.
  std::filesystem::path path;
  std::uint64_t files = 0;
  /// Contents that have several names count once.
  std::uint64_t bytes = 0;
  /// File contents that crossed a link. The rest of `bytes` was here already.
  std::uint64_t bytes_received = 0;
  std::uint64_t bytes_sent = 0;
  std::chrono::duration<double> elapsed{};
};

}  // namespace usbrdma::inline USBRDMA_ABI::models
