#pragma once

// Lists this machine's endpoints for all the channels of a loop, without blocking the loop.

#include <array>

#include <usbrdma/io/detail/loop/offload.hpp>
#include <usbrdma/lanes/filter.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class endpoint_survey : immovable {
 public:
  explicit endpoint_survey(event_loop& loop) : loop_(&loop) {}

  /// The endpoints that `filter` says to connect, and the faults of the kinds that it allows.
  [[gnu::cold]] task<survey_result> survey(const lane_filter& filter, bool with_interfaces) {
    survey_result all;
    for (const lane_kind_traits& each : lane_kinds) {
      if (each.kind == control_kind ? !with_interfaces : !filter.allows_some(each.kind)) continue;
      survey_call::handle& latest = latest_.at(rank_of(each.kind));
      // Only a survey that begins after this call will do. Callers that wait together share it.
      const survey_call::handle earlier = latest;
      if (earlier && !earlier->is_done()) co_await earlier->wait("looking for lanes");
      if (latest == earlier) latest = start(each.transport_of(*loop_));
      const survey_call::handle call = latest;
      if (!call->is_done()) co_await call->wait("looking for lanes");
      const survey_result& found = call->value();
      for (const endpoint& end : found.endpoints) {
        if (filter.should_connect(end)) all.endpoints.push_back(end);
      }
      all.faults.insert(all.faults.end(), found.faults.begin(), found.faults.end());
    }
    co_return all;
  }

 private:
  using survey_call = offloaded_call<survey_result>;

  survey_call::handle start(transport& source) const {
    return survey_call::start(*loop_, [&source] { return source.survey(); });
  }

  event_loop* loop_;
  std::array<survey_call::handle, lane_kinds.size()> latest_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
