#pragma once

// The relay lane: one end of a circuit, as a pipe of bytes.

#include <usbrdma/lanes/relay/hops.hpp>
#include <usbrdma/protocol/lane.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::relay {

class relay_lane final : public lane {
 public:
  /// `handle` points at this lane until it is fenced.
  relay_lane(hop_set& hops, const circuit_id& circuit, rank_id first_hop, relay_lane*& handle)
      : hops_(&hops), circuit_(circuit), first_hop_(first_hop), handle_(&handle) {
    handle = this;
  }

  ~relay_lane() override { fence(); }

  // Every relay on the way may have to wait for a processor.
  lane_traits traits() const noexcept override {
    return {.least_window = 4 * cell_size, .silence_limit = std::chrono::milliseconds(100)};
  }

  void start(lane_sink& sink) noexcept override { sink_ = &sink; }

  std::size_t send(std::span<const const_bytes> parts) noexcept override {
    std::size_t taken = 0;
    for (const_bytes part : parts) {
      while (!part.empty()) {
        if (filling_ == nullptr && in_flight_ == window) {
          wants_room_ = true;
          return taken;
        }
        if (filling_ == nullptr) {
          filling_ = &hops_->begin(data_header());
          ++in_flight_;
        }
        const std::size_t count = filling_->append(part);
        taken += count;
        part = part.subspan(count);
        if (!part.empty()) flush();
      }
    }
    return taken;
  }

  void flush() noexcept override {
    if (filling_ != nullptr) hops_->send(first_hop_, *std::exchange(filling_, nullptr));
  }

  /// The router closes a circuit that loses a link, so silence is not this lane's fault.
  bool reaches_far_end() const noexcept override { return true; }

  bool fence() noexcept override {
    if (handle_ == nullptr) return true;
    *std::exchange(handle_, nullptr) = nullptr;
    flush();
    hops_->send(first_hop_, {.kind = cell_kind::close, .circuit = circuit_});
    return true;
  }

  void on_data(std::uint32_t credit, const_bytes data) {
    expect(credit <= in_flight_, "credit of a circuit");
    in_flight_ -= credit;
    if (!data.empty()) {
      ++consumed_;
      sink_->receive(data);
    }
    if (handle_ == nullptr) return;
    if (consumed_ >= window / 4) hops_->send(first_hop_, data_header());
    if (credit > 0 && std::exchange(wants_room_, false)) sink_->writable();
  }

 private:
  cell_header data_header() noexcept {
    return {cell_kind::data, std::exchange(consumed_, 0), circuit_};
  }

  hop_set* hops_;
  circuit_id circuit_;
  rank_id first_hop_;
  relay_lane** handle_;
  lane_sink* sink_ = nullptr;
  cell* filling_ = nullptr;
  std::uint32_t in_flight_ = 0;
  std::uint32_t consumed_ = 0;
  bool wants_room_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::relay
