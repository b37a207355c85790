#pragma once

// Gives a raw queue pair's requests memory that the device can reach: inline data, the caller's
// regions, or staging buffers.

#include <bit>
#include <cstring>
#include <memory>
#include <vector>

#include <usbrdma/verbs/detail/connection.hpp>
#include <usbrdma/verbs/detail/work_request.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Where the bytes of one posted request are.
struct located_memory {
  std::size_t size = 0;
  bool is_inline = false;
  /// One bit for each of the request's pieces that is copied. Those lie in `stage`, in order.
  std::uint32_t staged = 0;
  pinned_buffer* stage = nullptr;
  /// Registrations that were made for this request alone.
  std::vector<std::unique_ptr<registration>> own_keys;
};

/// Only posted requests have a staging buffer, so the depths bound their number.
class work_memory {
 public:
  explicit work_memory(verbs_connection& connection) : connection_(&connection) {}

  /// Appends the request's entries to `sges`. False if it must wait until a region is registered.
  /// Throws if it cannot be staged. In every case `place` needs a `release`.
  bool locate(const work_request& request, located_memory& place, std::vector<ibv_sge>& sges) {
    place.size = split(request);
    place.is_inline = goes_inline(request, place.size);
    if (place.is_inline) {
      for (const bytes piece : pieces_) sges.push_back(sge_of(piece, 0));
      return true;
    }
    // A USB4 receive has one entry, though the driver reports four.
    const bool must_stage = request.is_receive() && pieces_.size() > 1 && is_usb4();
    const std::size_t first = sges.size();
    std::size_t staged_size = 0;
    bool any_pending = false;
    for (std::size_t i = 0; i < pieces_.size(); ++i) {
      const bytes piece = pieces_[i];
      const registration* keys = must_stage ? nullptr : keys_for(request, piece, place);
      const bool ready = keys != nullptr && keys->is_ready();
      sges.push_back(sge_of(piece, ready ? keys->local_key : 0));
      if (ready) continue;
      if (keys != nullptr && piece.size() > largest_registration_on_loop) return false;
      any_pending |= keys != nullptr;
      place.staged |= 1U << i;
      staged_size += piece.size();
    }
    if (staged_size == 0) return true;
    try {
      place.stage = &take_stage(staged_size);
    } catch (const error&) {
      if (any_pending) return false;  // That registration may have used up the memlock limit.
      throw;
    }
    stage(request, place, std::span(sges).subspan(first));
    if (staged_size == place.size) {
      sges.resize(first + 1);
      sges.back().length = static_cast<std::uint32_t>(staged_size);
    }
    return true;
  }

  /// Copies to the caller's buffers what is staged of the first `count` bytes that arrived.
  void unstage(const work_request& request, const located_memory& place, std::size_t count) {
    if (place.stage == nullptr) return;
    split(request);
    const std::byte* from = place.stage->memory().data();
    for (std::size_t i = 0; i < pieces_.size() && count > 0; ++i) {
      const std::size_t size = std::min(pieces_[i].size(), count);
      count -= size;
      if ((place.staged & (1U << i)) == 0) continue;
      std::memcpy(pieces_[i].data(), from, size);
      from += size;
    }
  }

  void release(located_memory& place) noexcept {
    if (place.stage != nullptr) spare_stages_.push_back(std::exchange(place.stage, nullptr));
    place.staged = 0;
    place.own_keys.clear();
  }

 private:
  bool is_usb4() const noexcept { return connection_->facts().info.usb4; }

  /// Lists the request's buffers in `pieces_`, up to the largest message, and returns their size.
  /// Empty ones are left out, since some cards take a length of zero to mean 2 GiB.
  std::size_t split(const work_request& request) {
    pieces_.clear();
    const std::size_t most = connection_->facts().max_message;
    std::size_t size = 0;
    for (std::size_t i = 0; i < request.memory.count(); ++i) {
      const bytes buffer = request.memory[i];
      const bytes piece = buffer.first(std::min(buffer.size(), most - size));
      if (!piece.empty()) pieces_.push_back(piece);
      size += piece.size();
    }
    return size;
  }

  /// The CPU copies inline data, and its view of a dma-buf may be stale.
  bool goes_inline(const work_request& request, std::size_t size) const {
    if (request.fills_memory() || size == 0 || size > connection_->max_inline()) return false;
    return std::ranges::none_of(
        pieces_, [this](bytes piece) { return connection_->domain().is_in_dma_buf(piece); });
  }

  /// A registration that suits the request, which may be pending. Null if there is none.
  const registration* keys_for(const work_request& request, bytes piece, located_memory& place) {
    verbs_domain& domain = connection_->domain();
    const registration* keys = domain.registration_for(piece, region_use::local);
    if (piece.size() > largest_registration_on_loop && needs_own_keys(request, keys)) {
      if (auto made = domain.register_part(piece)) {
        keys = place.own_keys.emplace_back(std::move(made)).get();
      }
    }
    return keys != nullptr && (keys->writable || !request.fills_memory()) ? keys : nullptr;
  }

  /// USB4 never registers a large region whole. A UC receive cannot wait for its region, because
  /// a message that finds no receive is dropped.
  bool needs_own_keys(const work_request& request, const registration* keys) const noexcept {
    if (keys == nullptr) return is_usb4();
    return !keys->is_ready() && request.is_receive() &&
           connection_->options().type == verbs::queue_pair_type::uc;
  }

  /// Points the entries of the staged pieces into the staging buffer, and copies what is to be
  /// sent.
  void stage(const work_request& request, const located_memory& place, std::span<ibv_sge> sges) {
    bytes room = place.stage->memory();
    for (std::size_t i = 0; i < pieces_.size(); ++i) {
      if ((place.staged & (1U << i)) == 0) continue;
      const bytes piece = pieces_[i];
      if (!request.fills_memory()) std::memcpy(room.data(), piece.data(), piece.size());
      sges[i] = sge_of(room.first(piece.size()), place.stage->local_key());
      room = room.subspan(piece.size());
    }
  }

  pinned_buffer& take_stage(std::size_t size) {
    size = std::bit_ceil(std::max(size, mapping::page_size()));
    const auto found = std::ranges::find(spare_stages_, size,
                                         [](pinned_buffer* each) { return each->memory().size(); });
    if (found == spare_stages_.end()) return connection_->add_buffer(size);
    pinned_buffer& taken = *std::exchange(*found, spare_stages_.back());
    spare_stages_.pop_back();
    return taken;
  }

  verbs_connection* connection_;
  std::vector<bytes> pieces_;
  std::vector<pinned_buffer*> spare_stages_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
