#pragma once

// The parts of an engine that carry out requests.

#include <usbrdma/protocol/matching/receiver.hpp>
#include <usbrdma/protocol/matching/sender.hpp>
#include <usbrdma/protocol/rma/grant_table.hpp>
#include <usbrdma/protocol/rma/initiator.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

struct engine_parts : engine_core {
  engine_parts(session_events& events, const time_point& time, const duration& absence,
               std::uint64_t first_grant, std::uint64_t shared_features)
      : engine_core(events, time, absence, shared_features), grants(*this, first_grant) {}

  sender sends{*this};
  receiver receives{*this};
  initiator one_sided{*this, sends};
  grant_table grants;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
