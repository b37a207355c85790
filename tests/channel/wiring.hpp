#pragma once

#include <string>
#include <vector>

#include "channel/traffic.hpp"
#include "support/log_capture.hpp"

namespace test {

/// Runs `ip` on a host, with the commands that `lines` has between semicolons.
inline void ip(const hosts& bed, int host, const std::string& lines) {
  bed(ur::detail::concat("exec ", host, " sh -c 'echo \"", lines,
                         "\" | tr \";\" \"\\n\" | ip -batch -'"));
}

/// Sets `net.SETTING`, such as "ipv4.conf.all.rp_filter=2", on hosts 0 and 1.
inline void set_on_both(const hosts& bed, const std::string& setting) {
  for (const int host : {0, 1}) bed(ur::detail::concat("exec ", host, " sysctl -qw net.", setting));
}

/// One end of a cable, with the only address that it has.
struct port {
  std::string name;
  std::string address;
};

/// The `ip` command that makes a pair of interfaces, listed after those that it made before.
inline std::string add_veth(const std::string& name, const std::string& peer_name) {
  // When both ends have the same index, the kernel takes up to a second to report their carrier.
  static int index = 1024;
  index += 2;
  return ur::detail::concat("link add ", name, " index ", index, " type veth peer name ", peer_name,
                            " index ", index + 1);
}

/// Joins hosts 0 and 1 by a new cable.
inline void plug_in(const hosts& bed, const port& near, const port& far) {
  ip(bed, 0, add_veth(near.name, far.name) + " netns " + bed.name_of(1));
  for (const int host : {0, 1}) {
    const auto& [name, address] = host == 0 ? near : far;
    ip(bed, host,
       "link set " + name + " addrgenmode none; address add " + address + " dev " + name +
           "; link set " + name + " up");
  }
}

/// Whether the client's lane from its interface `near` to the server's `far` comes up and sends.
inline bool comes_to_join(traffic& run, const std::string& near, const std::string& far) {
  const auto sent = [&] {
    std::uint64_t count = 0;
    for (const ur::lane_info& lane : run.lanes()) {
      const bool matches = lane.name.substr(0, lane.name.find('#')) == "tcp:" + near &&
                           lane.peer_name == far && lane.state == ur::lane_state::up;
      if (matches) count += lane.bytes_sent;
    }
    return count;
  };
  if (!becomes_true([&] { return sent() > 0 || run.client.over; })) return false;
  const std::uint64_t goal = sent() + 200'000;
  return becomes_true([&] { return sent() > goal || run.client.over; }) && !run.client.over;
}

inline std::ptrdiff_t lanes_up(traffic& run) {
  return std::ranges::count(run.lanes(), ur::lane_state::up, &ur::lane_info::state);
}

}  // namespace test
