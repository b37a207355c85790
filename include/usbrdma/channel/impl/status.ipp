#pragma once

// The body for channel/status.hpp: it finds the status files in /proc, and decodes them. Any
// process of this user may have made such a file, so nothing in one is trusted.

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include <usbrdma/channel/detail/status/format.hpp>
#include <usbrdma/channel/detail/status/process_folder.hpp>
#include <usbrdma/core/detail/record.hpp>
#include <usbrdma/core/detail/sort.hpp>
#include <usbrdma/core/detail/time.hpp>
#include <usbrdma/io/detail/status_file.hpp>

namespace usbrdma::inline USBRDMA_ABI {
namespace detail {

/// Adds what a process's status files hold to its status.
class status_decoder {
 public:
  explicit status_decoder(process_status& process) : process_(&process) {}

  /// `number` is the file's descriptor in that process. A file that was decoded under another
  /// number is skipped. A slot that is malformed is left out, and costs no other.
  void decode(const descriptor& file, int number) {
    struct stat facts{};
    check(::fstat(file.get(), &facts), "fstat");
    if (!seen_.emplace(facts.st_dev, facts.st_ino).second) return;
    const std::size_t count = static_cast<std::size_t>(facts.st_size) / sizeof(status_slot);
    if (count > status_file::max_slots) throw error(errc::protocol_error, "it is too large");
    if (count > slots_left_)
      throw error(errc::limit_exceeded, "it has too many channels, so some contexts are left out");
    slots_left_ -= count;
    for (std::size_t index = 0; index < count; ++index) {
      try {
        record_reader record(read_slot(file, index));
        if (record.at_end()) continue;
        if (index == status_format::summary_slot) {
          add_summary(record);
        } else {
          add_channel(record, number);
        }
      } catch (const error& failure) {
        if (failure.code() != errc::protocol_error) throw;
        process_->problem = "a part of its status is malformed";
      }
    }
  }

  /// Those of all the files, with the oldest first.
  std::vector<process_status::event> events() const {
    std::vector<process_status::event> all;
    all.reserve(events_.size());
    for (const auto& [time, event] : events_) all.push_back(event);
    return all;
  }

 private:
  /// A busy machine may delay a loop's timer by so much.
  static constexpr duration allowed_delay = std::chrono::milliseconds(500);

  /// Both copies are torn only if two updates overlap the read, so a few attempts are enough.
  static std::string read_slot(const descriptor& file, std::size_t index) {
    for (int attempt = 0; attempt < 8; ++attempt) {
      status_slot slot{};
      const auto offset = static_cast<off_t>(index * sizeof slot);
      if (check(::pread(file.get(), &slot, sizeof slot, offset), "pread") != sizeof slot) break;
      if (const std::optional<std::string_view> record = slot.read()) return std::string(*record);
    }
    throw error(errc::protocol_error, "the checksum is wrong");
  }

  static std::string text_from(record_reader& record) {
    return record.get_text("text", status_slot::capacity);
  }

  /// The bound keeps sums and differences from overflowing.
  static std::chrono::nanoseconds time_from(std::uint64_t nanoseconds) {
    if (nanoseconds >= std::uint64_t{1} << 62) throw record_reader::bad("time", "is out of range");
    return std::chrono::nanoseconds(static_cast<std::int64_t>(nanoseconds));
  }

  static lane_state state_from(std::uint64_t number) {
    if (number > static_cast<std::uint64_t>(lane_state::down))
      throw record_reader::bad("state", "is out of range");
    return static_cast<lane_state>(number);
  }

  void add_summary(record_reader& record) {
    process_->channels_omitted += record.get<std::uint32_t>("omitted channels");
    const auto count = record.get<std::uint8_t>("events", status_format::max_events);
    for (unsigned index = 0; index < count; ++index) {
      const auto figures = record.get<status_format::event_figures>("event");
      process_status::event event;
      event.time = std::chrono::system_clock::time_point(time_from(figures.time));
      event.state = state_from(figures.state);
      event.peer_id = text_from(record);
      event.lane = text_from(record);
      event.reason = text_from(record);
      events_.emplace(time_from(figures.time), std::move(event));
    }
  }

  void add_channel(record_reader& record, int number) {
    const auto figures = record.get<status_format::channel_figures>("channel");
    process_status::channel found;
    found.key = concat(number, ".", figures.number);
    found.id = text_from(record);
    found.peer_id = text_from(record);
    found.address = text_from(record);
    found.is_relayed = figures.is_relayed != 0;
    found.peer_loop_away = time_from(figures.peer_absence);
    found.peer_silent = time_from(figures.peer_silence);
    const duration age = now_ - time_from(figures.written);
    if (now_ > time_from(figures.due) + allowed_delay)
      found.loop_away = std::max(age, duration::zero());
    const bool is_moving = found.loop_away == duration::zero() && !process_->is_stopped;
    while (record.get<std::uint8_t>("lane marker") != 0)
      found.lanes.push_back(lane_from(record, is_moving));
    found.lanes_omitted = record.get<std::uint32_t>("omitted lanes");
    insertion_sort(found.lanes, [](const auto& a, const auto& b) { return a.name < b.name; });
    process_->channels.push_back(std::move(found));
  }

  static process_status::lane lane_from(record_reader& record, bool is_moving) {
    const auto figures = record.get<status_format::lane_figures>("lane");
    process_status::lane lane;
    lane.name = text_from(record);
    lane.peer_name = text_from(record);
    lane.kind = static_cast<lane_kind>(figures.kind);  // A later release may have more kinds.
    lane.state = state_from(figures.state);
    lane.rate = static_cast<double>(figures.bulk_rate);
    lane.round_trip = time_from(figures.round_trip);
    lane.bytes_sent = figures.bytes_sent;
    lane.bytes_received = figures.bytes_received;
    lane.recoveries = figures.recoveries;
    lane.send_rate = is_moving ? static_cast<double>(figures.send_rate) : 0;
    lane.receive_rate = is_moving ? static_cast<double>(figures.receive_rate) : 0;
    return lane;
  }

  process_status* process_;
  std::set<std::pair<dev_t, ino_t>> seen_;
  std::size_t slots_left_ = 16 * status_file::max_slots;
  std::multimap<std::chrono::nanoseconds, process_status::event> events_;
  /// From before any record is read, so that a pause of the reader is not taken for the writer's.
  duration now_ = clock::now().time_since_epoch();
};

/// Nothing, if the process publishes no status, is not this user's to see, or has ended. Throws if
/// it `is_named` by the caller and the kernel hides it.
[[gnu::cold]] inline std::optional<process_status> status_of_process(int pid, bool is_named) {
  const uid_t user = ::geteuid();
  const process_folder folder(pid, user);
  const std::vector<process_folder::memfd> files = folder.memfds(status_file::name_prefix);
  if (files.empty() && is_named && folder.is_hidden()) {
    throw system_failure(EACCES, concat("the kernel hides process ", pid,
                                        ", which has another group, has capabilities that this "
                                        "one lacks, or is not dumpable"));
  }
  if (files.empty()) return std::nullopt;
  const std::optional<process_folder::facts> facts = folder.read_facts();
  if (!facts) return std::nullopt;

  process_status process;
  process.pid = pid;
  process.command = facts->command;
  process.is_stopped = facts->is_stopped;
  status_decoder decoder(process);
  bool has_status = false;
  for (const process_folder::memfd& each : files) {
    const std::vector<std::string_view> name = split(each.name, ':');
    // A child that ran no fork handlers has its parent's descriptors until it execs.
    if (name.size() < 3 || name[2] != facts->own_pid) continue;
    try {
      const descriptor file = folder.open(each, user);
      if (!file) continue;
      if (parse_number<unsigned>(name[1]) != status_file::version) {
        throw error(errc::version_mismatch,
                    concat("its format is version ", printable(name[1]),
                           ", and this release reads ", status_file::version));
      }
      decoder.decode(file, each.number);
    } catch (const error& failure) {
      process.problem = concat("cannot read its status: ", failure.what());
    }
    has_status = true;
  }
  if (!has_status) return std::nullopt;
  process.events = decoder.events();
  return process;
}

}  // namespace detail

std::vector<process_status> running_processes(std::vector<int> pids) {
  const bool are_named = !pids.empty();
  if (!are_named) pids = detail::process_folder::all_pids();
  std::ranges::sort(pids);
  pids.erase(std::unique(pids.begin(), pids.end()), pids.end());
  std::vector<process_status> processes;
  for (const int pid : pids) {
    if (std::optional<process_status> found = detail::status_of_process(pid, are_named))
      processes.push_back(std::move(*found));
  }
  return processes;
}

}  // namespace usbrdma::inline USBRDMA_ABI
