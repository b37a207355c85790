// CPU idle states that are slow to leave. A message to a loop that sleeps waits for that.

#include <cstdint>
#include <limits>

#include "../units.hpp"
#include "advice.hpp"
#include "examination.hpp"

namespace cli::doctor {
namespace {

const path processors = "sys/devices/system/cpu";

/// In microseconds, as all latencies here. It is several round trips of a good cable.
constexpr long deep_latency = 50;
constexpr long any_latency = std::numeric_limits<long>::max();

struct idle_state {
  std::string name;
  long latency = 0;
};

/// The limit that a program such as tuned has set for all CPUs. Only root may read it.
long requested_latency(const examination& machine) {
  std::int32_t limit = 0;
  std::ifstream device(machine.full("dev/cpu_dma_latency"), std::ios::binary);
  return device.read(reinterpret_cast<char*>(&limit), sizeof limit) ? limit : any_latency;
}

/// The limit of one CPU, which the kernel writes as "n/a" if it is zero, and "0" if there is none.
long resume_latency(const examination& machine, const path& cpu) {
  const std::string text = machine.read(cpu / "power/pm_qos_resume_latency_us");
  if (text == "n/a") return 0;
  const long limit = leading_number(text).value_or(0);
  return limit > 0 ? limit : any_latency;
}

/// The slowest state that any CPU may enter. Nothing if the kernel shows no states.
std::optional<idle_state> deepest_idle_state(const examination& machine) {
  const long requested = requested_latency(machine);
  std::optional<idle_state> deepest;
  for (const std::string& name : machine.list(processors, "cpu")) {
    const path cpu = processors / name;
    if (machine.read(cpu / "online") == "0") continue;
    const long limit = std::min(requested, resume_latency(machine, cpu));
    for (const std::string& state : machine.list(cpu / "cpuidle", "state")) {
      const path folder = cpu / "cpuidle" / state;
      const long latency = machine.number(folder / "latency").value_or(0);
      if (latency > limit || machine.read(folder / "disable") == "1") continue;
      if (!deepest || latency > deepest->latency) {
        deepest = idle_state{machine.read(folder / "name"), latency};
      }
    }
  }
  return deepest;
}

}  // namespace

void check_idle_states(examination& machine) {
  const std::optional<idle_state> deepest = deepest_idle_state(machine);
  if (!deepest) return;
  const std::string message = format("the deepest idle state, %s, takes up to %ld us to wake from",
                                     deepest->name.c_str(), deepest->latency);
  if (deepest->latency < deep_latency) return machine.ok("idle-states", "CPU", message);
  machine.warning(
      "idle-states", "CPU", message + ", which delays a message after a pause",
      format("if latency matters more than idle power: sudo cpupower idle-set -D %ld, at each boot "
             "(the package is %s)",
             deep_latency,
             advice::for_machine(machine).fedora
                 ? "kernel-tools"
                 : "linux-cpupower, or on Ubuntu linux-tools-generic"));
}

}  // namespace cli::doctor
