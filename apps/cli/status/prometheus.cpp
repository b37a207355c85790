#include <map>
#include <nlohmann/json.hpp>

#include "../units.hpp"
#include "report.hpp"

namespace cli::status {
namespace {

/// Gathers samples by metric, since the text format wants those of each together.
class exposition {
 public:
  /// A name that ends in "_total" is a counter's, and any other a gauge's.
  template <class Number>
  void add(const std::string& name, const char* help, const std::string& labels, Number value) {
    const std::string metric = "usbrdma_" + name;
    std::string& text = families_[metric];
    if (text.empty()) {
      text = format("# HELP %s %s\n# TYPE %s %s\n", metric.c_str(), help, metric.c_str(),
                    name.ends_with("_total") ? "counter" : "gauge");
    }
    text += metric + (labels.empty() ? "" : "{" + labels + "}") + " " +
            nlohmann::json(+value).dump() + "\n";
  }

  std::string text() const {
    std::string all;
    for (const auto& [metric, family] : families_) all += family;
    return all;
  }

 private:
  std::map<std::string, std::string> families_;
};

/// A label's value must be UTF-8. Without control characters, it is quoted just as in JSON.
std::string label(const char* name, const std::string& value) {
  const auto not_utf8 = nlohmann::json::error_handler_t::replace;
  return name + ("=" + nlohmann::json(printable(value)).dump(-1, ' ', false, not_utf8));
}

void add_lane(exposition& out, const std::string& labels, const process::lane& lane) {
  out.add("lane_up", "1 if the lane is connected, even as a spare.", labels,
          lane.state != usbrdma::lane_state::down);
  out.add("lane_spare", "1 if the lane is idle because a better one shares its wire.", labels,
          lane.state == usbrdma::lane_state::spare);
  out.add("lane_sent_bytes_total", "Bytes sent on the lane.", labels, lane.bytes_sent);
  out.add("lane_received_bytes_total", "Bytes received on the lane.", labels, lane.bytes_received);
  out.add("lane_send_bytes_per_second", "The lane's present rate of sending.", labels,
          lane.send_rate);
  out.add("lane_receive_bytes_per_second", "The lane's present rate of receiving.", labels,
          lane.receive_rate);
  out.add("lane_round_trip_seconds", "The lane's round trip, or 0 until it is measured.", labels,
          seconds_in(lane.round_trip));
  out.add("lane_recoveries_total", "How often the lane has come back.", labels, lane.recoveries);
}

void add_channel(exposition& out, const std::string& labels, const process::channel& channel) {
  out.add("channel_loop_away_seconds", "For how long this side's loop has not run.", labels,
          seconds_in(channel.loop_away));
  out.add("channel_peer_loop_away_seconds", "For how long the peer's loop has not run.", labels,
          seconds_in(channel.peer_loop_away));
  out.add("channel_peer_silent_seconds", "For how long nothing has come from the peer.", labels,
          seconds_in(channel.peer_silent));
  out.add("channel_relayed", "1 if the channel has no working lane, and relies on relays.", labels,
          channel.is_relayed);
  out.add("channel_omitted_lanes", "Lanes that are not reported.", labels, channel.lanes_omitted);
  for (const process::lane& lane : channel.lanes)
    add_lane(out, labels + "," + label("lane", lane.name), lane);
}

void add_process(exposition& out, const process& one) {
  const std::string labels =
      label("pid", std::to_string(one.pid)) + "," + label("command", one.command);
  out.add("process_stopped", "1 if a signal or a debugger has stopped the process.", labels,
          one.is_stopped);
  out.add("process_readable", "1 if all of the process's status could be read.", labels,
          one.problem.empty());
  out.add("process_channels", "The process's open channels.", labels,
          one.channels.size() + one.channels_omitted);
  for (const process::channel& channel : one.channels) {
    add_channel(out,
                labels + "," + label("channel", channel.key) + "," + label("peer", channel.peer_id),
                channel);
  }
}

}  // namespace

std::string as_prometheus(const std::vector<process>& processes) {
  exposition out;
  out.add("processes", "This user's processes that publish a status.", "", processes.size());
  for (const process& one : processes) add_process(out, one);
  return out.text();
}

}  // namespace cli::status
