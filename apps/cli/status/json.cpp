#include "../lane_json.hpp"
#include "report.hpp"

namespace cli::status {
namespace {

using json = nlohmann::ordered_json;

template <class Item, class Convert>
json array_of(const std::vector<Item>& items, Convert convert) {
  json array = json::array();
  for (const Item& item : items) array.push_back(convert(item));
  return array;
}

json channel_json(const process::channel& channel) {
  const auto with_rates = [](const process::lane& lane) {
    return lane_json(lane, lane.send_rate, lane.receive_rate);
  };
  return {{"key", channel.key},
          {"id", channel.id},
          {"peer", channel.peer_id},
          {"address", channel.address},
          {"relayed", channel.is_relayed},
          {"loop_away_seconds", seconds_in(channel.loop_away)},
          {"peer_loop_away_seconds", seconds_in(channel.peer_loop_away)},
          {"peer_silent_seconds", seconds_in(channel.peer_silent)},
          {"lanes", array_of(channel.lanes, with_rates)},
          {"lanes_omitted", channel.lanes_omitted}};
}

json event_json(const process::event& event) {
  return {{"time", seconds_in(event.time.time_since_epoch())},
          {"peer", event.peer_id},
          {"lane", event.lane.empty() ? json() : json(event.lane)},
          {"state", to_string(event.state)},
          {"reason", event.reason}};
}

json process_json(const process& one) {
  return {{"pid", one.pid},
          {"command", one.command},
          {"stopped", one.is_stopped},
          {"problem", one.problem.empty() ? json() : json(one.problem)},
          {"channels", array_of(one.channels, channel_json)},
          {"channels_omitted", one.channels_omitted},
          {"events", array_of(one.events, event_json)}};
}

}  // namespace

std::string as_json(const std::vector<process>& processes, bool on_one_line) {
  const json report{{"version", 1},
                    {"time", seconds_in(std::chrono::system_clock::now().time_since_epoch())},
                    {"processes", array_of(processes, process_json)}};
  // A peer's name need not be UTF-8.
  const auto not_utf8 = json::error_handler_t::replace;
  return report.dump(on_one_line ? -1 : 2, ' ', /*ensure_ascii=*/true, not_utf8) + "\n";
}

}  // namespace cli::status
