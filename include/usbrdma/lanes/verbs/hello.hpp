#pragma once

// The first record of a verbs lane's handshake, in which each side describes its queue pair.

#include <array>

#include <usbrdma/lanes/verbs/pairing.hpp>
#include <usbrdma/lanes/verbs/pipe.hpp>
#include <usbrdma/verbs/detail/connection.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

using verbs_nonce = std::array<std::byte, 16>;

struct verbs_hello {
  static constexpr std::uint16_t version = 1;

  /// The bits of `features`. The first release sends none, nor any field after them.
  static constexpr std::uint64_t large_slots = 1;
  static constexpr std::uint64_t gid_variants = 2;
  static constexpr std::uint64_t needs_global_route = 4;
  static constexpr std::uint64_t writable_slots = 8;

  /// The largest slot that a peer without `large_slots` can be told of.
  static constexpr std::uint32_t basic_slot = 16384;

  port_offer port;
  /// The queue pair's address, without the GID, which is chosen from the two sides' `port`.
  verbs::endpoint address;
  pipe_shape slots;
  std::uint64_t max_message = 0;
  std::uint8_t max_reads = 0;
  verbs_nonce nonce{};
  /// A page on which to try WRITE and READ, or zero for a lane that uses neither.
  std::uint64_t scratch_address = 0;
  std::uint32_t scratch_key = 0;
  std::uint64_t features = large_slots | gid_variants;
  /// Which of `gid_choices` to use. Only the connecting side's counts.
  std::uint8_t gid_variant = 0;
  /// With `writable_slots`.
  slot_access slot_keys;

  bool has(std::uint64_t feature) const noexcept { return (features & feature) != 0; }

  void write(record_writer& record) const {
    record.put(version);
    port.write(record);
    record.put(address.queue_pair_number).put(address.psn).put(address.lid).put(address.mtu);
    record.put(slots.slots).put(std::min(slots.slot_size, basic_slot));
    record.put(max_message).put(max_reads).put(nonce).put(scratch_address).put(scratch_key);
    record.put(features).put(slots.slot_size).put(gid_variant);
    if (has(writable_slots)) record.put(slot_keys);
  }

  static verbs_hello read(record_reader& record) {
    if (const auto theirs = record.get<std::uint16_t>("verbs version"); theirs != version) {
      throw error(errc::version_mismatch,
                  concat("the peer's verbs lanes have version ", theirs, ", and ours ", version));
    }
    verbs_hello hello;
    hello.port = port_offer::read(record);
    hello.address.queue_pair_number = record.get<std::uint32_t>("queue_pair_number");
    hello.address.psn = record.get<std::uint32_t>("psn");
    hello.address.lid = record.get<std::uint16_t>("lid");
    hello.address.mtu = record.get<std::uint16_t>("mtu");
    hello.slots.slots = record.get<std::uint32_t>("slots", pipe_shape::most_slots);
    hello.slots.slot_size = record.get<std::uint32_t>("slot size", basic_slot);
    hello.max_message = record.get<std::uint64_t>("largest message");
    hello.max_reads = record.get<std::uint8_t>("reads");
    hello.nonce = record.get<verbs_nonce>("nonce");
    hello.scratch_address = record.get<std::uint64_t>("scratch address");
    hello.scratch_key = record.get<std::uint32_t>("scratch key");
    hello.features = record.at_end() ? 0 : record.get<std::uint64_t>("verbs features");
    if (hello.has(large_slots)) {
      hello.slots.slot_size = record.get<std::uint32_t>("slot size", pipe_shape::largest_slot);
    }
    if (hello.has(gid_variants)) hello.gid_variant = record.get<std::uint8_t>("gid variant");
    if (hello.has(writable_slots)) hello.slot_keys = record.get<slot_access>("slot keys");
    const char* field = malformed_field(hello.address);
    if (hello.slots.slots < pipe_shape::fewest_slots) field = "slots";
    if (hello.slots.slot_size < pipe_shape::smallest_slot) field = "slot size";
    if (hello.max_message < basic_slot) field = "largest message";
    if (field != nullptr) throw record_reader::bad(field, "is out of range");
    return hello;
  }
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
