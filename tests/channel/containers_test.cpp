#include <usbrdma/io/detail/net/outward_interfaces.hpp>

#include "channel/wiring.hpp"

namespace {

ur::detail::subnet subnet_at(const std::string& host, std::uint8_t prefix) {
  return {ur::detail::look_up({host, 0}, true).at(0).host(), prefix};
}

/// A machine's interfaces as the kernel would list them. Each has a link-local address.
struct made_up_host {
  void add(const std::string& name, const std::string& kind, const std::string& address = "",
           std::uint32_t bridge = 0) {
    const auto index = static_cast<std::uint32_t>(links.size() + 1);
    links.push_back({index, name, kind, bridge, bridge != 0 ? "bridge" : ""});
    interfaces.emplace_back().name = name;
    interfaces.back().subnets = {subnet_at(ur::detail::concat("fe80::", number, ":", index), 64)};
    if (!address.empty()) interfaces.back().subnets.push_back(subnet_at(address, 120));
  }

  int number = 0;
  std::vector<ur::detail::link_facts> links{};
  std::vector<ur::detail::network_interface> interfaces{};
};

}  // namespace

TEST_CASE("hardware is offered first, and the link-local addresses of guests are not offered") {
  made_up_host host;
  host.add("docker0", "bridge", "172.17.0.1");
  host.add("vmbr0", "bridge", "192.0.2.1");
  host.add("eno1", "", "", 2);
  host.add("veth0", "veth", "", 1);
  for (int guest = 0; guest < 9; ++guest) host.add("tap" + std::to_string(guest), "tun");
  host.add("eth0", "veth");
  host.add("thunderbolt0", "");
  std::string offered;
  for (const auto& each : ur::detail::choose_outward(host.interfaces, host.links))
    offered += ur::detail::concat(each.name, "/", each.subnets.size(), " ");
  CHECK(offered == "vmbr0/2 thunderbolt0/1 eth0/1 docker0/1 ");
}

TEST_CASE("a cable is among the first guesses, however many functions a card has") {
  std::array<std::vector<ur::detail::endpoint>, 2> ends;
  for (const int number : {0, 1}) {
    made_up_host host{number};
    for (int function = 0; function < 100; ++function)
      host.add("enp1s0v" + std::to_string(function), "");
    host.add("thunderbolt0", "");
    for (const auto& each : ur::detail::choose_outward(host.interfaces, host.links))
      ends.at(number).push_back(ur::detail::endpoint_for(each));
  }
  const std::vector<ur::detail::pairing> pairs = ur::detail::pair_interfaces(ends[0], ends[1], {});
  CHECK(pairs.size() == 128);
  CHECK(pairs.at(0).local.name == "thunderbolt0");
  CHECK(pairs.at(0).remote.name == "thunderbolt0");
}

TEST_CASE("a link-local cable is guessed, however many interfaces with subnets precede it") {
  for (const bool share_one_subnet : {false, true}) {
    CAPTURE(share_one_subnet);
    std::array<std::vector<ur::detail::endpoint>, 2> ends;
    for (const int number : {0, 1}) {
      made_up_host host{number};
      for (int card = 0; card < 13; ++card) {
        using ur::detail::concat;
        host.add(concat("eth", card), "",
                 concat("10.0.", share_one_subnet ? 0 : card, ".", (2 * card) + number + 1));
      }
      host.add("thunderbolt0", "");
      for (const auto& each : host.interfaces)
        ends.at(number).push_back(ur::detail::endpoint_for(each));
    }
    const auto is_cable = [](const ur::detail::pairing& each) {
      return each.local.name == "thunderbolt0" && each.remote.name == "thunderbolt0";
    };
    CHECK(std::ranges::count_if(ur::detail::pair_interfaces(ends[0], ends[1], {}), is_cable) == 1);
  }
}

TEST_CASE("200 containers on each host hide neither a link-local cable nor a late one") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 500mbit");
  bed("containers 0 200");
  bed("containers 1 200");
  test::plug_in(bed, {"usb0", "fe80::a/64 nodad"}, {"usb0", "fe80::b/64 nodad"});
  const test::usual_descriptor_limit limit;
  test::traffic run(bed, test::patient_meeting());
  CHECK(test::comes_to_join(run, "usb0", "usb0"));
  bed("add 1 0 1 500mbit");
  CHECK(test::comes_to_join(run, "cable1", "cable1"));
  run.finish();
}
