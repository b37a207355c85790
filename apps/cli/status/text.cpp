#include <algorithm>
#include <array>
#include <ctime>

#include "../units.hpp"
#include "report.hpp"

namespace cli::status {
namespace {

/// A line, if `time` is not zero.
std::string remark_on(const char* what, std::chrono::nanoseconds time) {
  return time.count() == 0 ? "" : format("    %s for %.1f s\n", what, seconds_in(time));
}

std::string lane_rows(const std::vector<process::lane>& lanes) {
  constexpr const char* row = "    %-*s %-5s %12s %12s %11s %10s\n";
  int width = 12;
  for (const process::lane& lane : lanes)
    width = std::max(width, static_cast<int>(printable(lane.name).size()));
  std::string text =
      format(row, width, "lane", "state", "sending", "receiving", "round trip", "recoveries");
  for (const process::lane& lane : lanes) {
    const bool has_round_trip =
        lane.state != usbrdma::lane_state::down && lane.round_trip.count() > 0;
    text +=
        format(row, width, printable(lane.name).c_str(), std::string(to_string(lane.state)).c_str(),
               format_rate(lane.send_rate).c_str(), format_rate(lane.receive_rate).c_str(),
               has_round_trip ? format_seconds(seconds_in(lane.round_trip)).c_str() : "-",
               std::to_string(lane.recoveries).c_str());
  }
  return text;
}

std::string channel_text(const process::channel& channel) {
  std::string text =
      printable("  " + channel.id + " to " + channel.peer_id + " (" + channel.address + ")") + "\n";
  text += remark_on("this side's loop has been away", channel.loop_away);
  text += remark_on("the peer's loop has been away", channel.peer_loop_away);
  text += remark_on("the peer has been silent", channel.peer_silent);
  if (channel.is_relayed) text += "    relayed through other ranks\n";
  if (!channel.lanes.empty()) text += lane_rows(channel.lanes);
  if (channel.lanes_omitted > 0)
    text += "    and " + std::to_string(channel.lanes_omitted) + " more lanes\n";
  return text;
}

std::string local_time(std::chrono::system_clock::time_point time) {
  const std::time_t whole = std::chrono::system_clock::to_time_t(time);
  std::tm parts{};
  std::array<char, 32> text{};
  if (::localtime_r(&whole, &parts) == nullptr ||
      std::strftime(text.data(), text.size(), "%F %T", &parts) == 0)
    return "@" + std::to_string(whole);
  return text.data();
}

std::string event_text(const process::event& event) {
  const std::string what = event.lane.empty() ? "the channel to " + event.peer_id + " failed"
                                              : event.lane + " to " + event.peer_id + " is " +
                                                    std::string(to_string(event.state));
  const std::string why = event.reason.empty() ? "" : ": " + event.reason;
  return "    " + local_time(event.time) + "  " + printable(what + why) + "\n";
}

std::string process_text(const process& one) {
  std::string text = format("%s, pid %d%s\n", printable(one.command).c_str(), one.pid,
                            one.is_stopped ? ", stopped" : "");
  if (!one.problem.empty()) text += "  " + printable(one.problem) + "\n";
  if (one.problem.empty() && one.channels.empty()) text += "  no channels\n";
  for (const process::channel& channel : one.channels) text += channel_text(channel);
  if (one.channels_omitted > 0)
    text += "  and " + std::to_string(one.channels_omitted) + " more channels\n";
  if (!one.events.empty()) text += "  last events\n";
  for (const process::event& event : one.events) text += event_text(event);
  return text;
}

}  // namespace

std::string as_text(const std::vector<process>& processes) {
  if (processes.empty()) return "No process of this user publishes a usbrdma status.\n";
  std::string text;
  for (const process& one : processes) text += (text.empty() ? "" : "\n") + process_text(one);
  return text;
}

}  // namespace cli::status
