#pragma once

#include <deque>
#include <memory>
#include <vector>

#include <usbrdma/protocol/engine.hpp>

// One real engine, whose peer is scripted byte by byte. The tests and the fuzzers share it.
namespace rig {

using namespace usbrdma::detail;  // NOLINT(google-build-using-namespace)
using usbrdma::access;
using usbrdma::errc;

/// The ways in which a request can differ from the plain one.
struct request_form {
  std::size_t extent_size = 0;  // If not zero, the buffer is a list of such extents, last first.
  bool has_notice = false;
  bool rematches = true;
  std::uint64_t ignored_tag_bits = 0;
};

/// An operation that frees its buffer as it completes, so that AddressSanitizer sees any later use.
struct operation final : request {
  operation(const request_params& params, std::size_t size, const request_form& form)
      : request(params), memory(size) {
    const bool is_one_sided = what == kind::write || what == kind::read;
    for (std::size_t offset = 0; form.extent_size != 0 && offset < size;
         offset += form.extent_size) {
      const std::size_t count = std::min(form.extent_size, size - offset);
      extent_storage.push_back(
          {std::span(memory).subspan(size - offset - count, count), offset, offset});
    }
    extents = extent_storage;
    if (extents.empty() || is_one_sided) buffer = memory;
    if (form.has_notice && is_one_sided) notice = &notice_send;
    rematches = form.rematches;
    ignored_tag_bits = form.ignored_tag_bits;
  }

  void on_complete() noexcept override {
    ensure(!std::exchange(finished, true), "an operation completes once");
    memory = std::vector<std::byte>();
    extent_storage = std::vector<byte_extent>();
  }

  request_params notice_send;
  std::vector<byte_extent> extent_storage;
  std::vector<std::byte> memory;
  bool finished = false;
};

/// The state of a lane, which outlives the engine's hold on it.
struct port {
  /// Ends the oldest direct transfer.
  void complete() {
    if (sink == nullptr || posted.empty()) return;
    const direct_transfer done = posted.front();
    posted.pop_front();
    done.local.front() = done.local.back();
    sink->completed(done.cookie);
  }

  void finish_fence() {
    posted.clear();
    if (fencing != nullptr) std::exchange(fencing, nullptr)->fenced();
  }

  bool is_device = false;
  lane_sink* sink = nullptr;     // While it is open.
  lane_sink* fencing = nullptr;  // While a device's fence is under way.
  std::size_t room = SIZE_MAX;
  std::uint64_t acknowledged = 0;  // What the script last said in a header.
  std::deque<direct_transfer> posted;
};

class scripted_lane final : public lane {
 public:
  explicit scripted_lane(port& state) : port_(&state) {}
  ~scripted_lane() override { await_fence(); }

  lane_traits traits() const noexcept override {
    return port_->is_device ? lane_traits{32 << 10, 4, true} : lane_traits{};
  }

  void start(lane_sink& sink) noexcept override { port_->sink = &sink; }
  void post(const direct_transfer& transfer) noexcept override {
    port_->posted.push_back(transfer);
  }

  std::size_t send(std::span<const const_bytes> parts) noexcept override {
    const std::size_t before = port_->room;
    for (const const_bytes part : parts) {
      last_byte_ = part.back();
      port_->room -= std::min(port_->room, part.size());
    }
    return before - port_->room;
  }

  const registration* registration_for(const_bytes /*memory*/,
                                       region_use /*use*/) noexcept override {
    return port_->is_device ? &keys_ : nullptr;
  }

  std::shared_ptr<registration> expose(bytes /*memory*/, access /*rights*/) noexcept override {
    return std::make_shared<registration>();
  }

  bool reaches_far_end() const noexcept override { return port_->room > 0; }

  bool fence() noexcept override {
    lane_sink* sink = std::exchange(port_->sink, nullptr);
    if (port_->is_device) port_->fencing = sink;
    return !port_->is_device;
  }

  void await_fence() noexcept override {
    port_->sink = port_->fencing = nullptr;
    port_->posted.clear();
  }

 private:
  port* port_;
  registration keys_;
  volatile std::byte last_byte_{};
};

class scripted_peer final : engine_host {
 public:
  /// The engine numbers its grants from here, its sessions and offers from 1, and its transfers in
  /// one series with the messages that arrive.
  static constexpr std::uint64_t first_grant = 1;

  scripted_peer() = default;
  ~scripted_peer() { protocol.reset(); }

  /// Adds a lane, and sends a first packet on it, which brings it up.
  port& add_lane(bool is_device) {
    port& added = ports.emplace_back();
    added.is_device = is_device;
    const auto id = static_cast<std::uint32_t>(ports.size());
    std::unique_ptr<lane> carrier = std::make_unique<scripted_lane>(added);
    if (protocol.reserve_session(id)) protocol.attach(id, carrier, true);
    protocol.pump();
    send_packet(added, {.kind = packet_kind::ack});
    return added;
  }

  operation& submit(request_params::kind what, std::size_t size, std::uint64_t tag_or_grant = 0,
                    const request_form& form = {}) {
    request_params params;
    params.what = what;
    params.key.tag = params.grant = tag_or_grant;
    operation& added = operations.emplace_back(params, size, form);
    protocol.submit(added);
    protocol.pump();
    return added;
  }

  void send_bytes(const port& over, const_bytes data) {
    if (over.sink != nullptr) over.sink->receive(data);
    protocol.pump();
  }

  void send_packet(const port& over, const packet_header& header, const_bytes payload = {}) {
    std::vector<std::byte> whole;
    add(whole, bytes_of(header));
    add(whole, payload);
    send_bytes(over, whole);
  }

  void send_segment(const port& over, const_bytes frames) {
    send_packet(over,
                {.kind = packet_kind::segment,
                 .size = static_cast<std::uint32_t>(frames.size()),
                 .ack = over.acknowledged,
                 .id = segments++},
                frames);
  }

  void send_frame(const port& over, frame_kind kind, const_bytes body, const_bytes tail = {}) {
    const auto size = static_cast<std::uint32_t>(body.size() + tail.size());
    std::vector<std::byte> whole;
    add(whole, bytes_of(frame_header{.kind = kind, .size = size}));
    add(whole, body);
    add(whole, tail);
    whole.resize(frame_size(size));
    send_segment(over, whole);
  }

  void pass_time(duration time) {
    now += time;
    if (now >= protocol.next_tick()) protocol.tick();
    protocol.pump();
  }

  time_point now = time_point() + std::chrono::hours(1);
  duration absence{};
  std::uint64_t segments = 0;
  std::size_t wakes = 0;
  std::size_t lazy_wakes = 0;
  std::deque<port> ports;
  std::deque<operation> operations;
  engine protocol{
      *this, now, absence, {std::chrono::seconds(10), std::chrono::seconds(1), first_grant}};

 private:
  static void add(std::vector<std::byte>& whole, const_bytes part) {
    whole.resize(whole.size() + part.size());
    copy_bytes(part, whole.data() + whole.size() - part.size());
  }

  void wake() noexcept override { ++wakes; }
  void wake_lazily() noexcept override { ++lazy_wakes; }
  void on_session_up(const lane_session& /*which*/) noexcept override {}
  void on_session_down(const lane_session& /*which*/,
                       const lane_failure& /*why*/) noexcept override {}
  void on_note(const_bytes /*note*/) noexcept override {}
  void on_end() noexcept override {}
};

}  // namespace rig
