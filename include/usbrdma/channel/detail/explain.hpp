#pragma once

// The errors of a channel's requests, in words.

#include <string>

#include <usbrdma/channel/detail/connection.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

inline std::string describe_tag(const request_params& step) {
  if (!step.is_masked()) return concat("tag ", step.key.tag);
  if (step.ignored_tag_bits == ~std::uint64_t{0}) return "any tag";
  return concat("tag ", step.key.tag, " under mask ", ~step.ignored_tag_bits);
}

inline std::string describe_step(const request_params& step, const std::string& peer) {
  switch (step.what) {
    case request_params::kind::send: return concat("send to ", peer, " with ", describe_tag(step));
    case request_params::kind::recv:
      return concat("recv from ", peer, " with ", describe_tag(step));
    case request_params::kind::probe: return concat("probe of ", peer, " for ", describe_tag(step));
    case request_params::kind::write: return concat("write to ", peer);
    case request_params::kind::read: return concat("read from ", peer);
    case request_params::kind::flush: return concat("flush to ", peer);
    case request_params::kind::revoke: return concat("revoke from ", peer);
    case request_params::kind::close: break;
  }
  return concat("close of the channel to ", peer);
}

inline std::string describe_mismatch(const request& recv) {
  const char* fate = recv.what == request_params::kind::recv ? ". It was dropped" : "";
  const std::string message =
      recv.is_masked() ? concat("the message with tag ", recv.found_tag) : "the message";
  if (recv.outcome == errc::message_too_long) {
    return concat(message, " has ", recv.found_size / recv.element_size,
                  " elements and the buffer only ", recv.payload().size() / recv.element_size, fate,
                  ". Use probe to learn a length first");
  }
  if (!recv.type.accepts(recv.found_type)) {
    return concat(message, " holds ", recv.found_type.name(), ", not ", recv.type.name(), fate);
  }
  return concat(message, "'s ", recv.found_size, " bytes are no whole number of ", recv.type.name(),
                fate);
}

/// For a step that failed because the channel has ended.
inline error explain_end(const std::string& step, connection& channel, errc code) {
  const char* lead = code == errc::peer_lost ? ": the peer is lost: " : ": ";
  std::string text = concat(step, lead, channel.protocol().cause());
  if (code != errc::peer_lost) return {code, text};
  if (!channel.obstacle().empty()) text += concat(". It seems that ", channel.obstacle());
  const std::string cut = channel.describe_cut();
  return {code, cut.empty() ? text : concat(text, ". ", cut)};
}

[[gnu::cold]] inline error explain(const request& failed, connection& channel) {
  const std::string step = describe_step(failed, channel.peer_name());
  if (failed.outcome == errc::closed && channel.protocol().is_in_closed_space(failed))
    return {errc::closed, concat(step, ": this rank has closed the group")};
  const std::optional<engine::side> closer = channel.protocol().partly_closed_by();
  if (failed.outcome == errc::closed && closer) {
    const char* who = closer == engine::side::local ? "this rank" : "the peer";
    return {errc::closed, concat(step, ": ", who, " has closed the group")};
  }
  switch (failed.outcome) {
    case errc::cancelled: return cancellation(step);
    case errc::type_mismatch:
    case errc::message_too_long:
      return {failed.outcome, concat(step, ": ", describe_mismatch(failed))};
    case errc::access_denied:
      return {failed.outcome, concat(step,
                                     ": no grant allows it. The memory must be exposed on this "
                                     "channel, with that right, and not revoked")};
    default: return explain_end(step, channel, failed.outcome);
  }
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
