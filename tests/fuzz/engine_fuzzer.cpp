// A script of a user's calls, lane events, and packets that are well framed but say anything.
#include <array>

#include "fuzz/input.hpp"
#include "fuzz/spare_blocks.hpp"
#include "protocol/rig.hpp"

namespace rig {
namespace {

class script {
 public:
  explicit script(fuzz::input input) : input_(input) {
    for (const bool is_device : {false, true}) peer_.add_lane(is_device);
    // Chance alone would hardly ever get as far as a large message on its way in.
    if (input_.below(2) == 0) return;
    peer_.send_frame(peer_.ports[0], frame_kind::offer,
                     bytes_of(frame::offer{{}, {}, 32768, 1, 0}));
    peer_.submit(request_params::kind::recv, 32768);
  }

  void play() {
    while (!input_.empty()) {
      port& lane = peer_.ports[input_.below(peer_.ports.size())];
      switch (input_.below(8)) {
        case 0:
        case 1: send_frame(lane); break;
        case 2: send_packet(lane); break;
        case 3: acknowledge(lane); break;
        case 4: submit(); break;
        case 5: call(); break;
        case 6: disturb(lane); break;
        default: peer_.pass_time(std::chrono::microseconds(100) * (1 << input_.below(16)));
      }
      peer_.protocol.pump();
    }
    peer_.protocol.reset();
    for (const operation& each : peer_.operations)
      ensure(each.finished, "a reset ends every operation");
  }

 private:
  static constexpr std::array<std::size_t, 8> sizes{0, 1, 64, 300, 16384, 32768, 40000, 65536};

  std::size_t size() { return sizes.at(input_.below(sizes.size())); }

  /// Mostly one that could mean something.
  std::uint64_t number() {
    const std::uint8_t choice = input_.byte();
    if (choice < 160) return choice % 8;
    if (choice < 208) return sizes.at(choice % sizes.size());
    if (choice < 224) return choice - 200;
    if (choice < 240) return UINT64_MAX - (choice - 224);
    const std::vector<std::byte>& memory = exposed_.at(choice % exposed_.size());
    return reinterpret_cast<std::uintptr_t>(memory.data()) + (choice < 248 ? 0 : size());
  }

  void send_frame(const port& over) {
    const auto kind = static_cast<frame_kind>(1 + input_.below(16));
    constexpr std::array<std::size_t, 17> words_in{0, 3, 6, 4, 2, 1, 2, 1, 2,
                                                   1, 3, 5, 1, 1, 1, 1, 6};
    std::vector<std::uint64_t> words(words_in.at(static_cast<std::size_t>(kind)));
    for (std::uint64_t& word : words) word = number();
    const std::size_t tail = kind == frame_kind::message ? size() / 2 : 0;
    peer_.send_frame(over, kind, std::as_bytes(std::span(words)), zeros(tail));
  }

  void send_packet(const port& over) {
    const packet_header header{.kind = static_cast<packet_kind>(1 + input_.below(9)),
                               .flags = input_.byte(),
                               .absence_ms = static_cast<std::uint16_t>(number()),
                               .size = static_cast<std::uint32_t>(size()),
                               .ack = over.acknowledged,
                               .id = number(),
                               .offset = number()};
    // What is left out of a payload has to come as the front of whatever follows.
    const std::size_t missing = input_.below(4) == 3 ? sizeof header : 0;
    peer_.send_packet(over, header,
                      zeros(header.payload_size() - std::min(missing, header.payload_size())));
  }

  void acknowledge(port& over) {
    for (const auto& each : peer_.protocol.sessions().all()) {
      if (&peer_.ports[each->id() - 1] != &over) continue;
      over.acknowledged =
          std::min(over.acknowledged + 1 + input_.byte(), each->window().packets().next());
    }
    peer_.send_packet(over, {.kind = packet_kind::ack, .ack = over.acknowledged});
  }

  void submit() {
    const auto what = static_cast<request_params::kind>(input_.below(6));
    const std::size_t length = size();
    const std::uint64_t tag_or_grant = input_.below(3);
    const request_form form{.extent_size = input_.below(3) * (1 + (length / 200)),
                            .has_notice = input_.below(2) == 1,
                            .rematches = input_.below(4) != 3,
                            .ignored_tag_bits = input_.below(4)};
    peer_.submit(what, length, tag_or_grant, form);
  }

  void call() {
    const std::size_t slot = input_.below(exposed_.size());
    switch (input_.below(9)) {
      case 0:
        if (!exposed_.at(slot).empty()) return;
        exposed_.at(slot).resize(1 + size());
        grants_.at(slot) =
            peer_.protocol.expose(exposed_.at(slot), static_cast<access>(1 + input_.below(3)));
        return;
      case 1:
        peer_.protocol.evict(grants_.at(slot));
        exposed_.at(slot) = std::vector<std::byte>();
        return;
      case 2: peer_.submit(request_params::kind::revoke, 0, grants_.at(slot)); return;
      case 3: peer_.submit(request_params::kind::close, 0); return;
      case 4: return peer_.protocol.close_space(0);
      default:
        if (!peer_.operations.empty())
          peer_.protocol.cancel(peer_.operations[input_.below(peer_.operations.size())]);
    }
  }

  void disturb(port& lane) {
    switch (input_.below(8)) {
      case 0: return lane.complete();
      case 1: return lane.finish_fence();
      case 2: lane.room = size(); return;
      case 3:
        lane.room = SIZE_MAX;
        if (lane.sink != nullptr) lane.sink->writable();
        return;
      case 4:
        if (lane.sink != nullptr) lane.sink->failed({"it broke"});
        return;
      case 5: return peer_.protocol.saw_peer_exit();
      case 6: peer_.absence = std::chrono::milliseconds(size()); return;
      default:
        if (peer_.ports.size() < 8) peer_.add_lane(input_.below(2) == 1);
    }
  }

  static const_bytes zeros(std::size_t count) {
    static const std::vector<std::byte> all(sizes.back());
    return std::span(all).first(count);
  }

  fuzz::input input_;
  std::array<std::vector<std::byte>, 2> exposed_;
  std::array<std::uint64_t, 2> grants_{};
  scripted_peer peer_;
};

}  // namespace
}  // namespace rig

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  rig::script({data, size}).play();
  return 0;
}
