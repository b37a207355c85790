// The three forms in which `usbrdma status` prints, one to a file.
#pragma once

#include <chrono>
#include <string>
#include <vector>

#include <usbrdma/channel/status.hpp>

namespace cli::status {

using process = usbrdma::process_status;

inline double seconds_in(std::chrono::duration<double> time) { return time.count(); }

std::string as_text(const std::vector<process>& processes);
std::string as_json(const std::vector<process>& processes, bool on_one_line);
std::string as_prometheus(const std::vector<process>& processes);

}  // namespace cli::status
