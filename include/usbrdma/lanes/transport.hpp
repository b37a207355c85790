#pragma once

// The interface by which a channel finds and opens the lanes of each kind.

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <usbrdma/lanes/kind.hpp>
#include <usbrdma/lanes/record_socket.hpp>
#include <usbrdma/protocol/lane.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A place on one machine where a lane could end. Each side offers its own to the other.
struct endpoint {
  bool operator==(const endpoint&) const = default;

  lane_kind kind{};
  /// The interface or device, as USBRDMA_LANES names it.
  std::string name;
  /// Tells apart several endpoints of one name, such as ports or rails.
  std::uint32_t index = 0;
  /// The network interfaces that share this wire, with spaces between, or `every_wire`. While a
  /// lane of a better kind is up on a wire, TCP on it is only the spare.
  std::string wire;
  /// The transport's own record, of at most 1 KiB. From the peer it is unchecked input.
  std::string details;
};

inline constexpr std::string_view every_wire = "*";

/// The name of a lane at `end`, as in USBRDMA_LANES.
inline std::string lane_name(const endpoint& end) {
  return concat(to_string(end.kind), end.name.empty() ? "" : ":", end.name);
}

/// Two endpoints that may be joined. Only a handshake across them proves it.
struct pairing {
  endpoint local;
  endpoint remote;
  /// Whether the hints say that it should work. A likely pairing is tried first, waited for when a
  /// channel opens, and retried often. Any other is tried only while one of its ends has no lane.
  bool likely = false;
  /// What a warning calls the cable at this end, which the rails of a USB4 cable have in common.
  std::string cable{};
  /// How many variants of the pairing there are, such as choices of GIDs, and which to try now.
  unsigned variants = 1;
  unsigned variant = 0;
};

/// A port that could not be offered.
struct port_fault {
  bool operator==(const port_fault&) const = default;

  lane_kind kind{};
  std::string name;
  /// As `pairing::cable`.
  std::string cable;
  /// The cause and the remedy.
  std::string problem;
  /// False for a port that is merely down, as one without a cable is.
  bool deserves_warning = true;
};

struct survey_result {
  std::vector<endpoint> endpoints;
  std::vector<port_fault> faults{};
};

/// Finds and opens the lanes of one kind. Each loop has one of each, as a service.
class transport {
 public:
  /// Lists this machine's endpoints. It may block, so it runs in the blocking pool, one call at a
  /// time.
  virtual survey_result survey() = 0;

  /// Why the last call of `pair` found nothing, for the text of an `errc::no_lane` error.
  virtual std::string no_pairing_reason() const { return {}; }

  /// The pairings worth a try, best first. Both lists hold only this transport's kind. `wires` are
  /// the network interfaces that are known or believed to be joined, the surest first.
  virtual std::vector<pairing> pair(std::span<const endpoint> local,
                                    std::span<const endpoint> remote,
                                    std::span<const pairing> wires) = 0;

  /// The two halves of opening a lane: the connecting side runs `dial`, and the accepting side
  /// `answer`. They exchange records over `control`, a connection of their own on which both sides
  /// have proved that they belong to the channel. They succeed only once a nonce from `control` has
  /// crossed the lane itself.
  ///
  /// They fail by throwing, and the channel passes the error on to the other side. It also bounds
  /// them in time, to a few seconds: give up sooner on a probe that will never arrive.
  virtual task<std::unique_ptr<lane>> dial(record_socket& control, const pairing& ends) = 0;
  virtual task<std::unique_ptr<lane>> answer(record_socket& control, const pairing& ends) = 0;

 protected:
  ~transport() = default;
};

/// All that code outside a kind's folder knows of the kind.
struct lane_kind_traits {
  lane_kind kind{};
  transport& (*transport_of)(event_loop&) = nullptr;
  /// What follows the colon in USBRDMA_LANES. Empty if the endpoints have no names.
  std::string_view name_syntax{};
  /// What warnings call the hardware that the kind needs. If it is not empty, the user is told why
  /// such hardware goes unused.
  std::string_view hardware{};
  /// Whether an endpoint takes only one lane, and one handshake, at a time.
  bool exclusive_ends = false;
  /// Throws if an environment variable of the kind has a bad value.
  void (*check_environment)() = nullptr;
};

template <class Transport>
transport& transport_service(event_loop& loop) {
  return loop.service<Transport>();
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
