#pragma once

// Reads this process's rank, group size and coordinator from whichever launcher started it.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <usbrdma/core/error.hpp>
#include <usbrdma/core/log.hpp>
#include <usbrdma/group/detail/launch/derived_ports.hpp>
#include <usbrdma/group/detail/launch/mlx_table.hpp>
#include <usbrdma/io/detail/net/address.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

struct launch {
  int rank = 0;
  int size = 1;
  std::string coordinator;  ///< A list of `HOST:PORT`. Only a group of one may lack it.
  std::string job;          ///< The same on all ranks of a job. It may be empty.
  std::string source;       ///< Where rank and size came from, for messages.
  /// If we chose the coordinator's port: that port, and then those to take if it is in use.
  std::vector<coordinator_port> derived_ports;
};

/// What the program chose itself.
struct launch_options {
  std::optional<int> rank;
  std::optional<int> size;
  std::string coordinator;
  std::string job;
  bool needs_coordinator = true;
};

namespace launchers {

inline error bad_launch(const auto&... parts) { return {errc::invalid_argument, concat(parts...)}; }

/// The first of some variables that is set, or, if none is, the name of the first with no value.
class setting {
 public:
  setting(std::initializer_list<const char*> names) : name_(*names.begin()) {
    for (const char* name : names) {
      if (const std::optional<std::string_view> value = variable(name)) {
        name_ = name;
        value_ = *value;
        return;
      }
    }
  }

  explicit operator bool() const { return !value_.empty(); }
  const char* name() const { return name_; }
  const std::string& text() const { return value_; }
  std::string described() const { return concat(name_, "=", printable(value_)); }

  int number(int least, int most = 1 << 20) const {
    const std::optional<int> value = parse_number<int>(value_);
    if (value && *value >= least && *value <= most) return *value;
    throw bad_launch(name_, " is ", quote(value_), ": use a number from ", least, " to ", most);
  }

 private:
  const char* name_;
  std::string value_;
};

inline void require_together(const setting& one, const setting& other) {
  if (one && !other) throw bad_launch(one.name(), " is set, but ", other.name(), " is not");
}

inline launch place(int rank, int size, std::string source) {
  if (size < 1) throw bad_launch(source, ": a group cannot have ", size, " ranks");
  if (rank < 0 || rank >= size) {
    throw bad_launch(source, ": rank ", rank, " is out of range: a group of ", size,
                     " has the ranks 0 to ", size - 1);
  }
  return {rank, size, {}, {}, std::move(source), {}};
}

inline launch place(const setting& rank, const setting& size) {
  require_together(rank, size);
  require_together(size, rank);
  return place(rank.number(0), size.number(1), concat(rank.name(), " and ", size.name()));
}

inline host_and_port checked_address(std::string_view text, std::string_view origin) {
  try {
    return parse_address(text);
  } catch (const error& failure) {
    throw bad_launch(origin, ": ", failure.what());
  }
}

inline std::string address(std::string_view host, int port) {
  const bool bare_ipv6 = host.find(':') != std::string_view::npos && !host.starts_with('[');
  return bare_ipv6 ? concat("[", host, "]:", port) : concat(host, ":", port);
}

/// Makes the coordinator all of `hosts`, which are guesses at where rank 0 runs.
inline void set_coordinator(launch& self, const std::vector<std::string>& hosts, int port) {
  constexpr std::size_t max_hosts = 64;
  std::vector<std::string> known;
  for (const std::string& host : hosts) {
    if (host.empty() || std::ranges::count(known, host) != 0 || known.size() == max_hosts) continue;
    self.coordinator += concat(known.empty() ? "" : ",", address(host, port));
    known.push_back(host);
  }
}

inline void derive_coordinator(launch& self, const std::vector<std::string>& hosts,
                               std::vector<coordinator_port> ports) {
  set_coordinator(self, hosts, ports.front().number);
  self.derived_ports = std::move(ports);
}

/// For a launcher whose own service listens at `host` and `port`.
inline void coordinate_beside(launch& self, const setting& host, const setting& port,
                              int usual_port) {
  if (!host) return;
  derive_coordinator(self, {host.text()}, ports_beside(port ? port.number(1, 65'535) : usual_port));
}

/// "box01" of "box[01-03,07],gpu5", and "r1n08" of "r[1-2]n[08-11]".
inline std::string first_slurm_host(const setting& list) {
  std::string host;
  std::string_view rest = list.text();
  for (;;) {
    const std::size_t stop = rest.find_first_of(",[]");
    host += rest.substr(0, stop);
    if (!host.empty() && (stop == std::string_view::npos || rest[stop] == ',')) return host;
    const std::size_t close = rest.find(']');
    if (close == std::string_view::npos || rest[stop] != '[') break;
    const std::string_view range = rest.substr(stop + 1, close - stop - 1);
    const std::string_view first = range.substr(0, range.find_first_of(",-"));
    if (!parse_number<unsigned>(first)) break;
    host += first;
    rest.remove_prefix(close + 1);
  }
  throw bad_launch(list.described(), " is not a Slurm host list");
}

inline std::string slurm_job() {
  const setting job{"SLURM_JOB_ID", "SLURM_JOBID"};
  const setting step{"SLURM_STEP_ID", "SLURM_STEPID"};
  return job ? concat(job.text(), ".", step.text()) : "";
}

/// The addresses of mpirun's machine, from Open MPI 4's
/// "JOB.0;tcp://ADDRESS,ADDRESS:PORT;tcp6://[ADDRESS]:PORT".
inline std::vector<std::string> mpirun_addresses() {
  const setting contact{"OMPI_MCA_orte_hnp_uri"};
  std::vector<std::string> found;
  for (std::string_view uri : split(contact.text(), ';')) {
    if (!uri.starts_with("tcp://") && !uri.starts_with("tcp6://")) continue;
    uri.remove_prefix(uri.find("//") + 2);
    for (const std::string_view host : split(uri.substr(0, uri.rfind(':')), ','))
      found.emplace_back(host);
  }
  return found;
}

/// The name of mpirun's machine, from Open MPI 5's "prterun-HOST-PID@1". It may hold hyphens.
inline std::string mpirun_name() {
  const setting space{"PMIX_NAMESPACE"};
  const std::string_view name = std::string_view(space.text()).substr(0, space.text().rfind('@'));
  const std::size_t first = name.find('-');
  const std::size_t last = name.rfind('-');
  if (name == space.text() || first == last || !parse_number<unsigned>(name.substr(last + 1)))
    return {};
  return std::string(name.substr(first + 1, last - first - 1));
}

/// MPI gives no coordinator, so this takes every guess of where rank 0 runs, the likeliest first.
inline void coordinate_mpi(launch& self, const setting& local_size, const setting& slurm_hosts) {
  std::vector<std::string> hosts{"127.0.0.1"};
  if (!local_size || local_size.number(1) != self.size) {
    hosts = {setting{"MASTER_ADDR"}.text(), slurm_hosts ? first_slurm_host(slurm_hosts) : ""};
    for (std::string& each : mpirun_addresses()) hosts.push_back(std::move(each));
    hosts.push_back(mpirun_name());
  }
  derive_coordinator(self, hosts, ports_for_job(self.job));
}

inline std::optional<launch> own() {
  const setting rank{"USBRDMA_RANK"};
  const setting size{"USBRDMA_SIZE"};
  if (!rank && !size) return std::nullopt;
  return place(rank, size);
}

inline launch jaccl(const setting& rank, const setting& devices) {
  const std::string origin = devices.described();
  const mlx_table matrix = read_mlx_table(devices.text(), origin);
  if (matrix.empty()) throw bad_launch(origin, ": the file is empty");
  for (std::size_t i = 0; i < matrix.size(); ++i) {
    if (matrix[i].size() == matrix.size()) continue;
    throw bad_launch(origin, ": the matrix has ", matrix.size(), " rows, but that of rank ", i,
                     " has ", matrix[i].size(), " cells");
  }
  launch self =
      place(rank.number(0), static_cast<int>(matrix.size()), concat(rank.name(), " and ", origin));
  if (const setting coordinator{"JACCL_COORDINATOR", "MLX_JACCL_COORDINATOR"}) {
    checked_address(coordinator.text(), coordinator.name());
    self.coordinator = coordinator.text();
  }
  return self;
}

inline launch mlx_ring(const setting& rank, const setting& hostfile) {
  const std::string origin = hostfile.described();
  const mlx_table rows = hostfile ? read_mlx_table(hostfile.text(), origin) : mlx_table();
  std::vector<host_and_port> hosts;
  for (const mlx_row& row : rows) {
    const std::string entry = concat(origin, ", rank ", hosts.size());
    if (row.empty() || row[0].size() != 1) throw bad_launch(entry, ": expected [\"HOST:PORT\"]");
    hosts.push_back(checked_address(row[0][0], entry));
  }
  // The launcher leaves the list empty for one host.
  if (hosts.empty() && rank.number(0) != 0) {
    throw bad_launch(rank.described(), ", but ", origin, " is empty, which means one rank");
  }
  const int size = hosts.empty() ? 1 : static_cast<int>(hosts.size());
  launch self = place(rank.number(0), size, concat(rank.name(), " and ", origin));
  if (hosts.empty()) return self;

  // An address may be that of the cable to the previous rank, which alone can reach it. So each
  // machine's coordinator is the next machine, and the last one's is rank 0.
  const std::string& here = hosts[static_cast<std::size_t>(self.rank)].host;
  auto next = static_cast<std::size_t>(here == hosts[0].host ? size : self.rank);
  while (next < hosts.size() && hosts[next].host == here) ++next;
  next %= hosts.size();
  std::vector<std::string> names;
  for (const std::vector<std::string>& cell : rows[next]) {
    for (const std::string& each : cell)
      names.push_back(checked_address(each, concat(origin, ", rank ", next)).host);
  }
  set_coordinator(self, names, hosts[0].port);
  return self;
}

inline std::optional<launch> mlx() {
  const setting rank{"JACCL_RANK", "MLX_RANK"};
  if (!rank) return std::nullopt;
  if (const setting devices{"JACCL_IBV_DEVICES", "MLX_IBV_DEVICES"}) return jaccl(rank, devices);
  if (std::getenv("MLX_HOSTFILE") != nullptr) return mlx_ring(rank, {"MLX_HOSTFILE"});
  const setting size{"MLX_WORLD_SIZE"};
  if (!size) {
    throw bad_launch(rank.name(), " is set, but none of JACCL_IBV_DEVICES, MLX_IBV_DEVICES, ",
                     "MLX_HOSTFILE and MLX_WORLD_SIZE is");
  }
  launch self = place(rank, size);
  coordinate_beside(self, {"NCCL_HOST_IP"}, {"NCCL_PORT"}, 12'345);
  return self;
}

inline std::optional<launch> torchrun() {
  const setting rank{"RANK"};
  if (!rank) return std::nullopt;
  launch self = place(rank, {"WORLD_SIZE"});
  coordinate_beside(self, {"MASTER_ADDR"}, {"MASTER_PORT"}, 29'500);
  // Each machine's agent counts restarts by itself, so that count cannot be part of the name.
  self.job = setting{"TORCHELASTIC_RUN_ID"}.text();
  return self;
}

inline std::optional<launch> open_mpi() {
  const setting rank{"OMPI_COMM_WORLD_RANK"};
  if (!rank) return std::nullopt;
  launch self = place(rank, {"OMPI_COMM_WORLD_SIZE"});
  self.job = setting{"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}.text();
  // Under Slurm the step is that of Open MPI's daemons, which leaves out mpirun's own machine.
  coordinate_mpi(self, {"OMPI_COMM_WORLD_LOCAL_SIZE"}, {"SLURM_JOB_NODELIST"});
  return self;
}

inline std::optional<launch> pmi() {
  const setting rank{"PMI_RANK", "PMI_ID"};
  if (!rank) return std::nullopt;
  launch self = place(rank, {"PMI_SIZE"});
  self.job = slurm_job();
  coordinate_mpi(self, {"MPI_LOCALNRANKS"}, {"SLURM_STEP_NODELIST"});
  return self;
}

inline std::optional<launch> slurm() {
  // A batch script has a rank and a task count too, but srun has started no peers for it.
  const setting hosts{"SLURM_STEP_NODELIST"};
  const setting rank{"SLURM_PROCID"};
  if (!hosts || !rank) return std::nullopt;
  launch self = place(rank, {"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"});
  self.job = slurm_job();
  // The other two help where a node's name does not resolve, if they stand for the first node.
  derive_coordinator(self,
                     {first_slurm_host(hosts), setting{"MASTER_ADDR"}.text(),
                      setting{"SLURM_LAUNCH_NODE_IPADDR"}.text()},
                     ports_for_job(self.job));
  return self;
}

/// Launchers nest, so the innermost likely one is asked first.
inline launch identify(const launch_options& given) {
  if (given.rank && given.size) return place(*given.rank, *given.size, "the options");
  if (given.rank) throw bad_launch("the options give a rank, but no size");
  if (given.size) throw bad_launch("the options give a size, but no rank");
  for (const auto launcher : {own, mlx, torchrun, open_mpi, pmi, slurm}) {
    if (std::optional<launch> self = launcher()) return std::move(*self);
  }
  // A process that was meant to have peers must not quietly compute alone.
  require_together({"USBRDMA_COORDINATOR"}, {"USBRDMA_RANK"});
  require_together({"JACCL_COORDINATOR", "MLX_JACCL_COORDINATOR", "JACCL_IBV_DEVICES",
                    "MLX_IBV_DEVICES", "MLX_HOSTFILE", "MLX_WORLD_SIZE"},
                   {"MLX_RANK"});
  require_together({"WORLD_SIZE"}, {"RANK"});
  require_together({"OMPI_COMM_WORLD_SIZE"}, {"OMPI_COMM_WORLD_RANK"});
  require_together({"PMI_SIZE"}, {"PMI_RANK"});
  if (!given.coordinator.empty()) throw bad_launch("the options give a coordinator, but no rank");
  return place(0, 1, "no launcher");
}

}  // namespace launchers

/// Reads the environment. Rank and size always come from one source. `given` wins over our own
/// variables, and those over a launcher's. With no launcher at all, the process is a group of one.
inline launch read_launch(const launch_options& given = {}) {
  using launchers::setting;
  launch self = launchers::identify(given);

  const setting job{"USBRDMA_JOB"};
  if (job || !given.job.empty()) self.job = given.job.empty() ? job.text() : given.job;

  const setting coordinator{"USBRDMA_COORDINATOR"};
  std::string origin = concat("the coordinator that goes with ", self.source);
  if (!given.coordinator.empty() || coordinator) self.derived_ports.clear();
  if (!given.coordinator.empty()) {
    self.coordinator = given.coordinator;
    origin = "the coordinator option";
  } else if (coordinator) {
    self.coordinator = coordinator.text();
    origin = coordinator.name();
  }
  if ((self.size == 1 || !given.needs_coordinator) && self.coordinator.empty()) return self;
  if (self.coordinator.empty()) {
    throw launchers::bad_launch(
        "rank ", self.rank, " of ", self.size, " (from ", self.source,
        ") has no coordinator: set USBRDMA_COORDINATOR on every rank to a HOST:PORT of rank 0");
  }
  for (const std::string_view each : split(self.coordinator, ',')) {
    if (launchers::checked_address(each, origin).port != 0 || self.rank == 0) continue;
    throw launchers::bad_launch(origin, ": rank ", self.rank, " cannot connect to port 0");
  }
  return self;
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
