// A lane in JSON, as `bench` and `status` both print it.
#pragma once

#include <chrono>
#include <nlohmann/json.hpp>

#include <usbrdma/channel/options.hpp>

namespace cli {

/// The rates are in bytes a second.
inline nlohmann::ordered_json lane_json(const usbrdma::lane_info& lane, double send_rate,
                                        double receive_rate) {
  const std::chrono::duration<double, std::micro> round_trip = lane.round_trip;
  return {{"name", lane.name},
          {"state", to_string(lane.state)},
          {"bytes_sent", lane.bytes_sent},
          {"bytes_received", lane.bytes_received},
          {"recoveries", lane.recoveries},
          {"bits_per_second_sent", send_rate * 8},
          {"bits_per_second_received", receive_rate * 8},
          {"round_trip_microseconds", round_trip.count()}};
}

}  // namespace cli
