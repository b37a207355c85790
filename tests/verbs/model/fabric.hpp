#pragma once

// A model of RDMA devices behind the libibverbs calls, above all of the `usb4_rdma` driver: its
// limits, the features it lacks, its errno values and the ways in which it fails.
//
// The linker sends the library's `ibv_*` calls here (`--wrap`). While a `fabric` lives they reach
// the model, and otherwise the real library.

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

namespace model {

enum class family { usb4, roce, infiniband, iwarp };

/// The operations that a device has beside SEND. It refuses the others with EOPNOTSUPP. A card that
/// has all has atomics too.
enum class features { all, no_read, send_only };

/// One row of a GID table. An empty address is a hole.
struct gid_row {
  std::string address;
  ibv_gid_type type = IBV_GID_TYPE_ROCE_V2;
  /// False for an address that nothing reaches.
  bool answers = true;
};

struct cable_end {
  int host = 0;
  ibv_mtu mtu = IBV_MTU_4096;
  /// By default a link-local row, then an IPv4 one.
  std::optional<std::vector<gid_row>> gids = std::nullopt;
  /// The number of the USB4 controller or card. By default twice the cable's, plus one at end b.
  std::optional<int> controller = std::nullopt;
  /// An SR-IOV function on InfiniBand, whose packets need a global route header in both directions.
  bool virtual_function = false;
};

struct cable_plan {
  family kind = family::usb4;
  features offers = features::all;
  /// A USB4 cable shows one device a rail at each end.
  int rails = 1;
  cable_end a = {.host = 0};
  cable_end b = {.host = 1};
  /// The largest packet that crosses, as through a switch. USB4 ignores it.
  std::size_t largest_packet = 4096;
  /// The driver's mode for talking to a Mac, which has no RC queue pairs.
  bool apple_mode = false;
  bool dma_buf = false;
  /// All the USB4 controllers of a host have one `unique_id`.
  bool shared_unique_id = false;
  /// The inline data that a card grants. It refuses a queue pair that asks for more.
  std::uint32_t max_inline = 128;
};

/// What one host has asked of the driver, where each post, poll and arm is a system call.
struct call_counts {
  std::uint64_t post_send = 0;
  std::uint64_t post_recv = 0;
  std::uint64_t poll = 0;
  std::uint64_t empty_poll = 0;
  std::uint64_t arm = 0;
  std::uint64_t get_event = 0;
  std::uint64_t registrations = 0;
  std::uint64_t dma_buf_registrations = 0;
  std::uint64_t queue_pairs = 0;
  std::uint64_t inline_sends = 0;
  std::uint64_t completions = 0;
  /// The 4 KiB steps that the USB4 driver has taken through registrations. It walks one from its
  /// start for every frame that it copies, whatever the size of the pages.
  std::uint64_t page_steps = 0;
  std::size_t peak_registrations = 0;

  /// The calls that move data, empty polls aside.
  [[nodiscard]] std::uint64_t data_path() const {
    return post_send + post_recv + poll + arm + get_event;
  }
};

/// The payload bytes that a cable has delivered, both ways together.
struct traffic {
  std::uint64_t sent = 0;
  std::uint64_t written = 0;
  std::uint64_t read = 0;

  [[nodiscard]] std::uint64_t total() const { return sent + written + read; }
};

struct live_objects {
  std::size_t contexts = 0;
  std::size_t queue_pairs = 0;
  std::size_t registrations = 0;
  std::size_t others = 0;
  std::size_t pinned_bytes = 0;

  bool operator==(const live_objects&) const = default;
};

/// A registration that exists now.
struct registered_range {
  const void* address = nullptr;
  std::size_t length = 0;
  unsigned access = 0;
};

/// The program defines this, and fails when it is called.
void report(const std::string& fault);

struct world;

/// Hosts joined by cables, all in this process. Every device is listed to everyone, so a test
/// gives each side the names of its own.
///
/// The destructor reports each breach of the driver's contract, and each leak.
class fabric {
 public:
  fabric();
  explicit fabric(const cable_plan& only_cable);
  fabric(const fabric&) = delete;
  fabric& operator=(const fabric&) = delete;
  ~fabric();

  /// Returns the cable's number. They count from 0.
  int add_cable(const cable_plan& plan);
  [[nodiscard]] std::vector<std::string> devices_of(int host) const;

  /// The ports go down and sends are refused. Receives stay pending, and no event arrives.
  void pull(int cable);
  /// The ports stay up and every frame vanishes.
  void mute(int cable);
  /// Frames wait in the cable, and arrive at `plug` even if their sender is long gone.
  void hold(int cable);
  /// Pulls the cable and unlists its devices. They cannot return until every context is closed.
  void remove(int cable);
  /// Undoes all four. Only after `pull` or `remove` do USB4 rails regain the credits they leaked.
  void plug(int cable);
  /// Lists or unlists one rail at one end. The driver adds and removes them one by one.
  void set_rail(int cable, int host, int rail, bool present);
  /// Makes a USB4 cable the one that `host` found last, as at a boot with every cable plugged in.
  void rediscover(int cable, int host);
  /// Leaves a USB4 cable as a few blackouts under load do: active, and without credits.
  void leak_credits(int cable);
  void set_gids(int cable, int host, const std::vector<gid_row>& rows);

  /// Loses each frame with probability `share`. A USB4 frame holds 4048 bytes, and its rail never
  /// regains the credit that a lost one took. Losing the first frame of a longer SEND is fatal.
  void lose_frames(double share, std::uint64_t seed);
  /// Holds back each completion with probability `share`, while up to 138 others overtake it.
  void reorder_completions(double share, std::uint64_t seed);
  /// While this is on, registering more than 1 MiB does not return.
  void stall_large_registrations(bool stalled);
  /// The `nth` completion from now, counting from 1, reports an error and fails its queue pair.
  void fail_completion(std::uint64_t nth);
  /// The `nth` completion from now has a wrong opcode: for a receive, that of a WRITE with
  /// immediate.
  void misreport_completion(std::uint64_t nth);
  /// The `nth` set-up call from now on a device of `host` fails with EIO. Zero calls it off.
  void fail_setup_call(int host, std::uint64_t nth);
  /// What the last of those three faults struck, or nothing if its turn has not come.
  [[nodiscard]] std::optional<std::string> struck() const;
  /// Drops one wake-up of a completion channel in `period`.
  void suppress_notifications(std::uint64_t period);
  [[nodiscard]] std::uint64_t suppressed_notifications() const;
  /// Lets each host pin `bytes`, which RLIMIT_MEMLOCK then reads. By default there is no limit.
  void limit_memlock(std::size_t bytes);

  [[nodiscard]] call_counts calls(int host) const;
  [[nodiscard]] traffic carried(int cable) const;
  [[nodiscard]] live_objects live() const;
  [[nodiscard]] std::size_t open_contexts(int cable) const;
  [[nodiscard]] std::size_t peak_pinned_bytes(int host) const;
  /// How many queue pairs sit on each rail at one end of a cable.
  [[nodiscard]] std::vector<int> rail_loads(int cable, int host) const;
  /// The credits that each USB4 rail has at one end of a cable. With too few it sends nothing.
  [[nodiscard]] std::vector<int> rail_credits(int cable, int host) const;
  [[nodiscard]] std::vector<registered_range> registrations(int host) const;
  /// The address vector that the newest queue pair of `host` was given.
  [[nodiscard]] ibv_ah_attr last_route(int host) const;
  /// The set-up calls that `thread` has made. On some device each of them blocks.
  [[nodiscard]] std::set<std::string> setup_calls_of(std::thread::id thread) const;

  /// Returns the breaches so far and forgives them.
  std::vector<std::string> take_breaches();

 private:
  std::unique_ptr<world> world_;
};

}  // namespace model
