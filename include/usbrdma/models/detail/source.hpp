#pragma once

// Reads the original files of a model, and detects changes to them.

#include <functional>
#include <memory>
#include <utility>

#include <usbrdma/io/detail/loop/offload.hpp>
#include <usbrdma/models/detail/scan.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

/// The original of a model. A read yields the contents as they were when listed, or throws.
class source {
 public:
  /// `scan` is called on other threads, and owns what it uses.
  static task<source> open(context& ctx, std::function<listing()> scan) {
    listing found = co_await offload(scan, "listing the source");
    co_return source(ctx, std::move(scan), std::move(found));
  }

  const manifest& list() const noexcept { return found_.list; }
  const fs::path& folder() const noexcept { return found_.folder; }

  /// Returns where in `buffer` the chunk lies.
  task<bytes> read(chunk extent, bytes buffer) {
    const std::shared_ptr<uncached_file> opened = file_at(extent.file);
    const bytes data = co_await opened->read(buffer, extent.offset, extent.size);
    // A write sets the file's times before it changes a byte, so checking them after the read is
    // enough.
    const entry& listed = list().entries[extent.file];
    if (data.size() != extent.size || stamp_of(opened->status()) != listed.stamp) {
      throw changed(listed.name);
    }
    co_return data;
  }

  /// Fails if any file has come, gone or changed since the listing.
  task<> check_unchanged() const {
    const listing now = co_await offload(scan_, "listing the source again");
    const auto [before, after] = std::ranges::mismatch(list().entries, now.list.entries);
    const bool more_before = before != list().entries.end();
    const bool more_after = after != now.list.entries.end();
    if (more_after && (!more_before || after->name < before->name)) throw changed(after->name);
    if (more_before) throw changed(before->name);
  }

 private:
  source(context& ctx, std::function<listing()> scan, listing found)
      : ctx_(&ctx), scan_(std::move(scan)), found_(std::move(found)) {}

  std::shared_ptr<uncached_file> file_at(std::uint32_t index) {
    if (latest_ && latest_index_ == index) return latest_;
    const fs::path path = found_.folder / list().entries[index].name;
    descriptor opened = open_path(path, O_RDONLY);
    if (!opened && errno == ENOENT) throw changed(list().entries[index].name);
    if (!opened) throw path_failure("read", path);
    latest_ = std::make_shared<uncached_file>(*ctx_, std::move(opened), path);
    latest_index_ = index;
    return latest_;
  }

  error changed(const std::string& name) const {
    return {errc::source_changed,
            concat(quote_path(found_.folder / name),
                   " changed during the copy. Run it again when it is still.")};
  }

  context* ctx_;
  std::function<listing()> scan_;
  listing found_;
  std::shared_ptr<uncached_file> latest_;
  std::uint32_t latest_index_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
