// The user's own settings: the key, and USBRDMA_LANES.

#include <cstdlib>

#include <usbrdma/auth/shared_key.hpp>

#include "../units.hpp"
#include "advice.hpp"
#include "examination.hpp"
#include "ports.hpp"

namespace cli::doctor {
namespace {

/// Lets people compare keys without showing them. It is too short to serve as a proof.
std::string fingerprint_of(const usbrdma::authenticator& key) {
  constexpr std::string_view label = "usbrdma key fingerprint";
  const usbrdma::authenticator::proof proof = key.sign(std::as_bytes(std::span(label)));
  std::string text;
  for (const std::byte each : std::span(proof).first(4)) {
    text += format("%02x", std::to_integer<unsigned>(each));
  }
  return text;
}

std::string mend_key(const std::string& file) {
  using std::filesystem::perms;
  std::error_code failure;
  const std::filesystem::file_status status = std::filesystem::status(file, failure);
  if (is_regular_file(status) &&
      (status.permissions() & (perms::others_read | perms::others_write)) != perms::none) {
    return "chmod 600 " + shell_word(file) + ", and make a new key if others may have read it";
  }
  if (file.empty()) return "unset USBRDMA_KEY_FILE";
  return "copy the cluster's key there with scp -p, or make the first: usbrdma keygen " +
         shell_word(file);
}

}  // namespace

void check_key(examination& machine) {
  const char* named = std::getenv("USBRDMA_KEY_FILE");
  if (named == nullptr && !machine.live()) return;
  const std::string file = named != nullptr ? named : usbrdma::auth::default_key_path();
  try {
    if (const auto key = usbrdma::auth::find_key()) {
      return machine.ok("key", "key", file + ", with the fingerprint " + fingerprint_of(*key));
    }
  } catch (const usbrdma::error& failure) {
    return machine.error("key", "key", failure.what(), mend_key(file));
  }
  machine.ok("key", "key",
             std::getenv("SUDO_USER") != nullptr
                 ? "not checked: run doctor without sudo for that"
                 : "none at " + file + ", so this user reaches only peers that have no key");
}

void check_lane_choice(examination& machine) {
  const std::string subject = "USBRDMA_LANES";
  const std::vector<port> ports = list_ports(machine);
  const lane_choice choice = read_lane_choice(machine, ports);
  const std::string fix = mend_lane_choice(machine, ports);
  for (const std::string& entry : choice.unmatched) {
    const bool is_well_formed =
        entry == "verbs" ||
        ((entry.starts_with("tcp:") || entry.starts_with("verbs:")) && !entry.ends_with(':'));
    const std::string lead = "'" + entry + "' matches nothing";
    if (!is_well_formed) {
      machine.error("lanes", subject, lead + ": it is not a kind of lane, or KIND:NAME", fix);
    } else if (choice.matches_nothing()) {
      machine.error("lanes", subject, lead + " on this machine, so no channel can open", fix);
    } else {
      machine.warning("lanes", subject, lead + " on this machine", fix);
    }
  }
  if (choice.unmatched.empty() && !choice.matched.empty()) {
    machine.ok("lanes", subject, "this machine has all that it names");
  }
}

}  // namespace cli::doctor
