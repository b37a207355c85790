// The commands that mend a fault, in the form that lasts on a given system.
#pragma once

#include <string>

#include "examination.hpp"

namespace cli::doctor {

/// `text` as one word of a shell command.
inline std::string shell_word(const std::string& text) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || std::string_view("/._-").find(letter) != std::string::npos;
  };
  if (!text.empty() && std::ranges::all_of(text, is_plain)) return text;
  std::string quoted = "'";
  for (const char letter : text) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

struct advice {
  static advice for_machine(const examination& machine) {
    const std::string family =
        machine.field("etc/os-release", "ID=") + machine.field("etc/os-release", "ID_LIKE=");
    const bool fedora = family.find("fedora") != std::string::npos;
    return {fedora, machine.live() ? machine.exists("run/NetworkManager") : fedora};
  }

  std::string reinstall_providers() const {
    return fedora ? "sudo dnf reinstall libibverbs"
                  : "sudo apt install --reinstall ibverbs-providers";
  }

  std::string bring_up(const std::string& interface) const {
    if (network_manager) return "sudo nmcli device connect " + shell_word(interface);
    return "sudo ip link set " + shell_word(interface) + " up";
  }

  std::string set_mtu(const std::string& interface, long mtu) const {
    if (network_manager) return modify_profile(interface, "ethernet.mtu " + std::to_string(mtu));
    return "sudo ip link set " + shell_word(interface) + " mtu " + std::to_string(mtu);
  }

  std::string add_address(const std::string& interface, const std::string& address) const {
    if (!network_manager) return "sudo ip address add " + address + " dev " + shell_word(interface);
    return modify_profile(interface, "ipv4.method manual ipv4.addresses " + address);
  }

  std::string open_firewall(const std::string& interface) const {
    if (!fedora) return "let in all TCP on " + interface;
    if (network_manager) return modify_profile(interface, "connection.zone trusted");
    return "sudo firewall-cmd --zone=trusted --change-interface=" + shell_word(interface);
  }

  /// Fedora, or a system like it.
  bool fedora = false;
  /// NetworkManager undoes what `ip` has set.
  bool network_manager = false;

 private:
  static std::string modify_profile(const std::string& interface, const std::string& settings) {
    const std::string device = shell_word(interface);
    return "sudo nmcli connection modify \"$(nmcli -g GENERAL.CONNECTION device show " + device +
           ")\" " + settings + " && sudo nmcli device connect " + device;
  }
};

}  // namespace cli::doctor
