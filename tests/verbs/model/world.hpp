#pragma once

// The state behind `model::fabric`. One mutex guards all of it.

#include <chrono>
#include <condition_variable>
#include <deque>
#include <filesystem>
#include <list>
#include <map>
#include <mutex>
#include <random>

#include "fabric.hpp"

namespace model {

using clock = std::chrono::steady_clock;
using payload = std::shared_ptr<const std::vector<std::byte>>;

constexpr std::uint32_t max_queue_depth = 1024;
constexpr int max_completions = 4096;
constexpr std::uint32_t max_message = 16U << 20U;
constexpr std::uint32_t psn_mask = 0xffffff;
constexpr std::size_t frame_payload = 4048;
constexpr int rail_credits = 768;
/// A USB4 message starts only when its rail has credits for this many frames, or for all of it.
constexpr int frames_to_start = 32;

struct cable;

struct rail {
  bool present = true;
  int queue_pairs = 0;
  int credits = rail_credits;
};

/// One end of a cable.
struct port {
  cable* link = nullptr;
  port* far = nullptr;
  cable_end plan;
  std::uint16_t lid = 0;
  /// The USB4 driver's number for this cable, which grows each time that one is plugged in.
  std::uint64_t peer_id = 0;
  std::vector<rail> rails;
};

struct device : ibv_device {
  port* end = nullptr;
  std::size_t rail = 0;
};

struct context : ibv_context {
  port* end = nullptr;
  std::size_t rail = 0;
  int children = 0;
};

struct domain : ibv_pd {
  int children = 0;
};

struct registration : ibv_mr {
  std::uint64_t iova = 0;
  unsigned access = 0;
  std::size_t pinned = 0;
};

/// A completion, with what the buffer held when it was posted.
struct completion {
  ibv_wc entry{};
  std::vector<ibv_sge> sources;
  payload posted;
  /// The places in a card's send queue that come free when it is polled.
  std::size_t frees = 0;
};

struct completion_queue : ibv_cq {
  std::deque<completion> entries;
  /// Completions that are held back, each with the number that may still overtake it.
  std::list<std::pair<completion, int>> late;
  bool armed = false;
  bool overflowed = false;
  unsigned unacknowledged_events = 0;
};

struct event_channel : ibv_comp_channel {
  std::deque<completion_queue*> events;
};

struct frame {
  enum class type {
    send,
    write,
    fetch_add,
    compare_swap,
    read,
    ack,
    read_reply,
    refusal,
    not_ready
  };

  type what = type::send;
  port* to = nullptr;
  std::uint32_t source = 0;
  std::uint32_t destination = 0;
  std::uint32_t psn = 0;
  std::uint64_t address = 0;
  std::uint32_t rkey = 0;
  std::uint32_t length = 0;
  std::optional<std::uint32_t> immediate;
  std::uint64_t compare_or_add = 0;
  std::uint64_t swap = 0;
  /// A USB4 SEND whose first frame was lost, and a later one not.
  bool headless = false;
  payload bytes;

  /// Whether it is a request whose answer holds bytes.
  [[nodiscard]] bool fetches() const { return what >= type::fetch_add && what <= type::read; }
};

struct send_request {
  std::uint64_t id = 0;
  std::vector<ibv_sge> pieces;
  frame request;
  clock::time_point due;
  int retries_left = 0;
  bool queued = true;  // It waits for its rail's credits.
  bool acknowledged = false;
  bool signalled = true;
};

struct receive_request {
  std::uint64_t id = 0;
  std::vector<ibv_sge> pieces;
};

struct queue_pair : ibv_qp {
  port* end = nullptr;
  std::size_t rail = 0;
  ibv_qp_cap capacity{};
  ibv_qp_attr settings{};
  /// What the device knows. `ibv_qp::state` is only what the program last asked for.
  ibv_qp_state condition = IBV_QPS_RESET;
  bool post_failed = false;
  std::uint32_t next_psn = 0;
  std::uint32_t expected_psn = 0;
  /// A card keeps a request's place until its completion, or a later one, has been polled.
  std::size_t places_taken = 0;
  std::size_t unreported = 0;
  std::deque<send_request> sends;
  std::deque<receive_request> receives;
  std::map<std::uint32_t, frame> early;
};

struct cable {
  enum class state { up, pulled, muted, held, removed };

  cable_plan plan;
  state condition = state::up;
  port a;
  port b;
  std::deque<frame> held;
  traffic carried;
};

struct host {
  call_counts calls;
  std::size_t pinned = 0;
  std::size_t peak_pinned = 0;
  std::size_t registrations = 0;
  std::uint32_t next_queue_pair = 0x900;
  std::uint64_t last_peer_id = 0;
  ibv_ah_attr last_route{};
  std::uint64_t setup_calls_until_failure = 0;
  std::map<std::uint32_t, queue_pair> queue_pairs;
};

struct world {
  std::mutex mutex;
  std::deque<cable> cables;
  std::deque<device> devices;
  std::map<int, host> hosts;
  std::list<context> contexts;
  std::list<domain> domains;
  std::list<event_channel> channels;
  std::list<completion_queue> completion_queues;
  std::map<std::uint32_t, registration> registrations;
  std::uint32_t next_key = 1;
  std::deque<frame> in_flight;

  double loss = 0;
  double reordering = 0;
  std::mt19937_64 random;
  std::uint64_t completions_until_failure = 0;
  std::uint64_t completions_until_misreport = 0;
  std::optional<std::string> struck;
  std::uint64_t suppression_period = 0;
  std::uint64_t notifications = 0;
  std::uint64_t suppressed = 0;
  std::size_t memlock = SIZE_MAX;

  std::vector<std::string> breaches;
  std::map<std::thread::id, std::set<std::string>> setup_calls;
  std::filesystem::path sysfs;
  bool registrations_stalled = false;
  std::condition_variable_any unstalled;

  std::condition_variable ending;
  bool ended = false;
  std::thread retransmitter;

  /// Records a breach of contract and returns `code`, the errno that the driver gives for it.
  int breach(const std::string& what, int code = 0) {
    breaches.push_back(what);
    return code;
  }

  host& host_of(const ibv_context* opened) {
    return hosts[static_cast<const context*>(opened)->end->plan.host];
  }

  /// The memory that a key and an address name, or null if they do not with `access`.
  std::byte* resolve(std::uint32_t key, std::uint64_t address, std::size_t length, unsigned access);

  /// Counts what it costs the USB4 driver to copy `length` bytes to or from a registration.
  void walk_pages(const queue_pair& pair, std::uint32_t key, std::uint64_t address,
                  std::size_t length);

  void transmit(const queue_pair& sender, frame sent);
  /// Transmits the requests that wait, in order, as far as the rail's credits allow.
  void transmit_queued(queue_pair& pair);
  /// Completes the requests that are acknowledged, as far as the device's order allows.
  void complete_acknowledged(queue_pair& pair, bool reads);
  /// Queues the completions that were held back.
  void release_late(completion_queue& queue);
  /// Delivers frames, and the answers to them, until none is left.
  void deliver();
  void retransmit_overdue();
  /// Moves a queue pair to the error state, which flushes everything on it.
  void fail(queue_pair& pair, ibv_wc_status first = IBV_WC_WR_FLUSH_ERR);
};

/// The world of the living fabric, if there is one.
world* active();

/// True when `left` reaches zero, and never again.
inline bool count_down(std::uint64_t& left) {
  if (left == 0) return false;
  return --left == 0;
}

inline bool is_usb4(const port& end) { return end.link->plan.kind == family::usb4; }

inline bool has_atomics(const port& end) {
  return !is_usb4(end) && end.link->plan.offers == features::all;
}

/// The USB4 driver acknowledges UC as it does RC, but never resends.
inline bool is_acknowledged(const queue_pair& pair) {
  return pair.qp_type == IBV_QPT_RC || is_usb4(*pair.end);
}

inline bool is_up(const port& end) {
  return end.link->condition != cable::state::pulled &&
         end.link->condition != cable::state::removed;
}

inline bool is_listed(const device& each) {
  return each.end->link->condition != cable::state::removed && each.end->rails[each.rail].present;
}

/// Brings the model's /sys/class/infiniband in line with its devices.
void publish_devices(const world& all);
/// Writes what sysfs says of a new device, apart from its state.
void describe_device(const device& added, int controller, int far_controller);

ibv_gid parse_gid(const std::string& address);
clock::duration ack_timeout(const queue_pair& pair);

int post_send(ibv_qp* pair, ibv_send_wr* request, ibv_send_wr** refused);
int post_recv(ibv_qp* pair, ibv_recv_wr* request, ibv_recv_wr** refused);
int poll_cq(ibv_cq* queue, int room, ibv_wc* entries);
int req_notify_cq(ibv_cq* queue, int solicited_only);

}  // namespace model
