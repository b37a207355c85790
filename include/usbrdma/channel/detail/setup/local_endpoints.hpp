#pragma once

// This side's endpoints as one channel last surveyed them, and warnings of cables that are
// unusable.

#include <string>
#include <vector>

#include <usbrdma/channel/detail/connection.hpp>
#include <usbrdma/lanes/device_monitor.hpp>
#include <usbrdma/lanes/endpoint_survey.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// A cable that has just been plugged in or pulled fails for a moment, which is no fault.
inline constexpr duration cable_settling_time = std::chrono::seconds(3);

/// Between processes of one host no cable matters.
inline bool needs_cables(connection& channel) noexcept {
  return std::ranges::none_of(channel.lanes().all(), [](const lane_record& lane) {
    return lane.ends.local.wire == every_wire && lane.session_id != 0;
  });
}

/// True the first time that it is called for `cable` in this process.
inline bool is_first_warning(const std::string& cable) {
  return logger::instance().record_if_new(concat("unusable cable ", cable));
}

class local_endpoints {
 public:
  /// Make it just before the first survey.
  explicit local_endpoints(event_loop& loop)
      : monitor_(&loop.service<device_monitor>()), generation_(monitor_->generation()) {}

  const std::vector<endpoint>& all() const noexcept { return latest_.endpoints; }
  const std::vector<port_fault>& faults() const noexcept { return latest_.faults; }

  /// Counts the changes of the endpoints, so that the peer can tell which list is the newer.
  std::uint32_t revision() const noexcept { return revision_; }

  /// What `remote_endpoints::take` reads.
  std::string encode() const {
    return encode_endpoints(all()) + record_writer().put(revision_).data();
  }

  /// True once for each change of the devices or interfaces. The caller then surveys again.
  bool needs_survey() {
    const std::uint64_t now = monitor_->generation();
    return now != std::exchange(generation_, now);
  }

  /// Takes a new survey, and returns whether its endpoints differ from the last one's.
  [[gnu::cold]] bool update(survey_result found) {
    if (found.faults != latest_.faults) faults_since_ = clock::now();
    const bool changed = found.endpoints != latest_.endpoints;
    latest_ = std::move(found);
    if (changed) ++revision_;
    return changed;
  }

  /// Warns of the ports' faults, if they have not changed for `least_age`.
  void warn_of_faults(connection& channel, duration least_age) {
    if (faults_since_ > clock::now() - least_age) return;
    faults_since_ = never;
    for (const port_fault& fault : faults()) {
      const bool matters = fault.deserves_warning && needs_cables(channel) &&
                           channel.settings().lanes.allows(fault.kind, fault.name);
      if (matters && is_first_warning(fault.cable)) {
        log(log_level::warn, fault.name, " cannot be used: ", fault.problem);
      }
    }
  }

 private:
  device_monitor* monitor_;
  std::uint64_t generation_;
  survey_result latest_;
  std::uint32_t revision_ = 0;
  time_point faults_since_ = never;  // `never` once they have been warned of.
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
