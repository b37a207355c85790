// Raw bytes, cut anywhere, into an engine that has one of every kind of operation under way.
#include "fuzz/input.hpp"
#include "fuzz/spare_blocks.hpp"
#include "protocol/rig.hpp"

namespace rig {
namespace {

void start_everything(scripted_peer& peer, const port& over) {
  peer.send_frame(over, frame_kind::offer, bytes_of(frame::offer{{}, {}, 600, 1, 0}));
  peer.submit(request_params::kind::recv, 600, 0, {.extent_size = 250});
  peer.submit(request_params::kind::recv, 64, 1);
  peer.submit(request_params::kind::probe, 0, 2);
  peer.submit(request_params::kind::send, 8);
  peer.submit(request_params::kind::send, limits::eager_message + 1);
  peer.submit(request_params::kind::write, 64, 1);
  peer.submit(request_params::kind::read, 64, 1);
  peer.submit(request_params::kind::recv, 64, 4, {.extent_size = 20, .ignored_tag_bits = 3});
  peer.submit(request_params::kind::write, 64, 1, {.extent_size = 20, .has_notice = true});
  peer.submit(request_params::kind::read, 64, 1, {.extent_size = 20, .has_notice = true});
  peer.submit(request_params::kind::flush, 0);
}

/// As a lane does that lets the kernel put a payload in its place.
const_bytes land(const port& over, const_bytes data) {
  const bytes place = over.sink->landing();
  const std::size_t count = std::min(place.size(), data.size());
  if (count == 0 || over.sink == nullptr) return data;
  copy_bytes(data.first(count), place.data());
  over.sink->landed(count);
  return data.subspan(count);
}

void play(fuzz::input input) {
  std::vector<std::byte> exposed(256);
  scripted_peer peer;
  const port& over = peer.add_lane(input.below(2) == 1);
  peer.protocol.expose(exposed, access::read_write);
  start_everything(peer, over);
  peer.add_lane(false);

  const std::size_t cut = 1 + input.byte();
  const bool lands = input.below(2) == 1;
  while (!input.empty() && over.sink != nullptr) {
    const const_bytes part = input.take(cut == 1 ? SIZE_MAX : cut - 1);
    peer.send_bytes(over, lands ? land(over, part) : part);
  }
}

}  // namespace
}  // namespace rig

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  rig::play({data, size});
  return 0;
}
