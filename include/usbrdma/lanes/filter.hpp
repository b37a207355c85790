#pragma once

// Parses and applies the list of lanes that may carry data.

#include <algorithm>
#include <string>
#include <vector>

#include <usbrdma/lanes/registry.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// What may carry data, in the syntax of USBRDMA_LANES.
class lane_filter {
 public:
  /// An empty `text` allows everything. Errors name `origin`.
  lane_filter(std::string_view text, std::string_view origin) : text_(trim(text)), origin_(origin) {
    if (text_.empty()) return;
    for (const std::string_view item : split(text, ',')) {
      const std::size_t colon = item.find(':');
      const std::string_view name = colon == std::string_view::npos ? "" : item.substr(colon + 1);
      const auto* found = std::ranges::find_if(lane_kinds, [&](const lane_kind_traits& each) {
        return to_string(each.kind) == item.substr(0, colon);
      });
      if (found == lane_kinds.end() ||
          (colon != std::string_view::npos && (name.empty() || found->name_syntax.empty()))) {
        throw error(errc::invalid_argument,
                    concat(origin, " has ", quote(item), ": use a comma list of ", syntax()));
      }
      rules_.push_back({found->kind, std::string(name)});
    }
  }

  bool allows(lane_kind kind, std::string_view name) const {
    return rules_.empty() || std::any_of(rules_.begin(), rules_.end(), [&](const rule& each) {
             return each.kind == kind && (each.name.empty() || each.name == name);
           });
  }

  bool allows_some(lane_kind kind) const {
    return rules_.empty() || std::any_of(rules_.begin(), rules_.end(),
                                         [&](const rule& each) { return each.kind == kind; });
  }

  /// Whether a lane to a dialled address must be bound to `interface`, because it is allowed by
  /// that name and the routing table could move it to another. "lo" and "ip" stand for no cable.
  bool confines_to(std::string_view interface) const {
    return allows(control_kind, interface) && !allows(control_kind, "") && interface != "lo" &&
           interface != "ip";
  }

  /// Whether to connect an endpoint at all. Where TCP may carry no data it still carries handshakes
  /// and heartbeats. Every TCP endpoint is then connected, so that those do not depend on one
  /// cable.
  bool should_connect(const endpoint& end) const {
    return allows(end.kind, end.name) || (end.kind == control_kind && !allows_some(end.kind));
  }

  /// For an error message. Empty if everything is allowed.
  std::string describe() const {
    return text_.empty() ? "" : concat(origin_, " is ", quote(text_));
  }

 private:
  struct rule {
    lane_kind kind;
    std::string name;  // Empty for all of the kind.
  };

  static std::string syntax() {
    std::string kinds;
    std::string named;
    for (const lane_kind_traits& each : lane_kinds) {
      kinds = concat(to_string(each.kind), kinds.empty() ? "" : ", ", kinds);
      if (each.name_syntax.empty()) continue;
      named = concat(named.empty() ? " and " : ", ", to_string(each.kind), ":", each.name_syntax,
                     named);
    }
    return kinds + named;
  }

  std::string text_;
  std::string origin_;
  std::vector<rule> rules_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
