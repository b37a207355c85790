#pragma once

// A rank's end of the circuit to one other rank: opening it, accepting it and closing it.

#include <memory>
#include <string_view>

#include <usbrdma/lanes/relay/lane.hpp>
#include <usbrdma/lanes/relay/link_map.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::relay {

/// Two ranks have at most one circuit. Either may open it, and if both do, the lower rank's stays.
class circuit_end : immovable {
 public:
  circuit_end(hop_set& hops, rank_id self, rank_id far) : hops_(&hops), self_(self), far_(far) {}

  bool exists() const noexcept { return is_opening_ || lane_ != nullptr; }
  bool is_open() const noexcept { return lane_ != nullptr; }
  bool was_opened_here() const noexcept { return id_.opener == self_; }
  std::uint32_t session() const noexcept { return session_of(id_); }
  std::uint32_t attempts() const noexcept { return own_serial_; }

  /// Whether the far rank has refused a circuit because its end of the channel has ended.
  bool is_refused_for_good() const noexcept { return is_refused_for_good_; }

  /// From this rank to the far one.
  const path& way() const noexcept { return way_; }

  void open(engine& channel, path way) {
    const circuit_id next{self_, far_, ++own_serial_};
    if (hops_->is_congested(way[1]) || !channel.reserve_session(session_of(next))) return;
    id_ = next;
    way_ = std::move(way);
    is_opening_ = true;
    hops_->send(way_[1], {.kind = cell_kind::open, .circuit = id_}, std::as_bytes(std::span(way_)));
  }

  /// `way` leads from the far rank to this one. False if the circuit is refused.
  bool accept(engine& channel, const circuit_id& offered, const path& way) {
    if (offered.serial <= far_serial_) return false;
    far_serial_ = offered.serial;
    if (exists() && was_opened_here() && self_ < far_) return false;
    close(channel, "the peer has replaced it");
    if (!channel.reserve_session(session_of(offered))) return false;
    id_ = offered;
    way_.assign(way.rbegin(), way.rend());
    hops_->send(way_[1], {.kind = cell_kind::accept, .circuit = id_});
    attach(channel);
    return true;
  }

  /// Takes a cell of the kind `accept`, `data` or `close`. One of an earlier circuit is dropped.
  void on_cell(engine& channel, const cell_header& header, const_bytes payload, rank_id from) {
    if (!exists() || header.circuit != id_) return;
    expect(from == way_[1], "sender of a cell");
    if (header.kind == cell_kind::close) {
      is_refused_for_good_ |= is_opening_ && header.credit == channel_ended;
      return close(channel, "its circuit was closed");
    }
    expect(is_opening_ == (header.kind == cell_kind::accept), "order of a circuit's cells");
    if (lane_ != nullptr) return lane_->on_data(header.credit, payload);
    is_opening_ = false;
    attach(channel);
  }

  void close(engine& channel, std::string_view reason) {
    if (lane_ != nullptr) channel.fail_session(session(), reason);
    if (is_opening_) channel.release_session(session());
    abandon();
  }

  /// For a channel that has ended, and so has fenced its lanes.
  void abandon() {
    if (std::exchange(is_opening_, false))
      hops_->send(way_[1], {.kind = cell_kind::close, .circuit = id_});
  }

 private:
  // A lane that the engine does not take closes the circuit as it is destroyed.
  void attach(engine& channel) {
    std::unique_ptr<lane> carrier = std::make_unique<relay_lane>(*hops_, id_, way_[1], lane_);
    static_cast<void>(channel.attach(session(), carrier, false));
  }

  hop_set* hops_;
  rank_id self_;
  rank_id far_;
  circuit_id id_;
  path way_;
  bool is_opening_ = false;
  bool is_refused_for_good_ = false;
  relay_lane* lane_ = nullptr;
  std::uint32_t own_serial_ = 0;
  std::uint32_t far_serial_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::relay
