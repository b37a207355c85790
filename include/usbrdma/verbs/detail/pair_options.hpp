#pragma once

// Checks `verbs::queue_pair_options` against a port, fills in its defaults, and encodes its times.

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>

#include <usbrdma/verbs/detail/port_facts.hpp>
#include <usbrdma/verbs/options.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

inline constexpr std::uint32_t most_sges = 32;
inline constexpr std::uint32_t largest_psn = 0xff'ffff;

/// The time that `ibv_qp_attr::timeout` means by `code`, from 1 to 31.
constexpr std::chrono::nanoseconds ack_timeout_of(unsigned code) noexcept {
  return std::chrono::nanoseconds(std::int64_t{4096} << code);
}

inline std::uint8_t ack_timeout_code(std::chrono::microseconds time) noexcept {
  if (time == std::chrono::microseconds::zero()) return 0;
  std::uint8_t code = 1;
  while (ack_timeout_of(code) < time) ++code;
  return code;
}

/// The microseconds that `ibv_qp_attr::min_rnr_timer` means by 1 to 31, and then by 0.
inline constexpr std::array<std::int64_t, 32> rnr_delays{
    10,    20,    30,    40,    60,     80,     120,    160,    240,    320,   480,
    640,   960,   1280,  1920,  2560,   3840,   5120,   7680,   10240,  15360, 20480,
    30720, 40960, 61440, 81920, 122880, 163840, 245760, 327680, 491520, 655360};

inline std::uint8_t rnr_delay_code(std::chrono::microseconds time) noexcept {
  const auto index = std::ranges::lower_bound(rnr_delays, time.count()) - rnr_delays.begin();
  return static_cast<std::uint8_t>((index + 1) % 32);
}

/// Returns `options` with a value in every field but `max_inline` and `psn`, or throws.
[[gnu::cold]] inline verbs::queue_pair_options complete_options(verbs::queue_pair_options options,
                                                                const port_facts& facts,
                                                                const ibv_device_attr& device) {
  const auto refusal = [&](errc code, std::string_view why) {
    return error(code, concat(facts.info.name, ": ", why));
  };
  const auto require = [&](const char* field, std::int64_t value, std::int64_t least,
                           std::int64_t most, const char* unit = "") {
    if (value >= least && value <= most) return;
    throw refusal(errc::invalid_argument, concat("a queue pair's ", field, " is ", least, " to ",
                                                 most, unit, ", not ", value));
  };
  const auto choose = [&](const char* field, std::optional<std::uint32_t>& value,
                          std::int64_t usual, std::int64_t least, std::int64_t most) {
    if (!value) value = static_cast<std::uint32_t>(std::min(usual, most));
    require(field, *value, least, most);
  };

  require("type", static_cast<std::int64_t>(options.type), 0, 1);
  require("send_depth", options.send_depth, 1, device.max_qp_wr);
  require("receive_depth", options.receive_depth, 1, device.max_qp_wr);
  require("send_depth plus receive_depth", std::int64_t{options.send_depth} + options.receive_depth,
          2, device.max_cqe);
  const std::int64_t sges = std::min<std::int64_t>(device.max_sge, most_sges);
  choose("send_sges", options.send_sges, 4, 1, sges);
  choose("receive_sges", options.receive_sges, 4, 1, sges);

  choose("mtu", options.mtu, facts.info.mtu, 256, facts.info.mtu);
  if (!std::has_single_bit(*options.mtu)) {
    throw refusal(errc::invalid_argument,
                  concat("a queue pair's mtu is a power of two, not ", *options.mtu));
  }
  require("psn", options.psn.value_or(0), 0, largest_psn);
  choose("gid_index", options.gid_index, facts.gids.front().index, 0, 255);
  if (std::ranges::count(facts.gids, *options.gid_index, &gid_entry::index) == 0) {
    throw refusal(errc::invalid_argument, concat("gid_index is ", *options.gid_index,
                                                 ", and that row of the GID table is empty"));
  }
  choose("service_level", options.service_level, facts.settings.service_level, 0, 15);
  choose("traffic_class", options.traffic_class, facts.settings.traffic_class, 0, 255);
  require("hop_limit", options.hop_limit, 0, 255);

  require("timeout", options.timeout.count(), 0, ack_timeout_of(31).count() / 1000, " us");
  require("retry_count", options.retry_count, 0, 7);
  require("rnr_retry", options.rnr_retry, 0, 7);
  require("rnr_delay", options.rnr_delay.count(), 0, rnr_delays.back(), " us");
  // We cannot know how many READs the peer can answer at a time. Four is safe with every card.
  choose("max_reads", options.max_reads, 4, 0, std::min(device.max_qp_init_rd_atom, 255));
  choose("max_peer_reads", options.max_peer_reads, 4, 0, std::min(device.max_qp_rd_atom, 255));

  if (!facts.info.usb4) return options;
  if (options.max_inline.value_or(0) > 0) {
    throw refusal(errc::not_supported, "max_inline: the USB4 driver has no inline data");
  }
  if (options.timeout.count() == 0 && options.type == verbs::queue_pair_type::rc) {
    throw refusal(errc::not_supported, "timeout: the USB4 driver cannot wait for ever");
  }
  return options;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
