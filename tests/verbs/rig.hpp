#pragma once

// Two RDMA cables for a test: the model's, or those of scripts/rdma-guest.

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <usbrdma/usbrdma.hpp>

#include "support/log_capture.hpp"
#include "support/test.hpp"
#include "verbs/model/fabric.hpp"

namespace test {

inline bool succeeds(const std::string& command) { return std::system(command.c_str()) == 0; }

inline void shell(const std::string& command) {
  INFO(command);
  REQUIRE(succeeds(command));
}

class rig {
 public:
  /// Soft-RoCE, in the guest.
  rig() = default;

  explicit rig(const model::cable_plan& plan) : model_(std::in_place, plan) {
    model_->add_cable(plan);
  }

  rig(const rig&) = delete;
  rig& operator=(const rig&) = delete;

  ~rig() {
    while (!model_ && !pulled_.empty()) plug(pulled_.back());
  }

  /// The first device at the end of `cable` that belongs to `host`, which is 0 or 1.
  std::string device(int cable, int host) const {
    if (!model_) return "rxe" + std::to_string((2 * cable) + host);
    const std::vector<std::string> names = model_->devices_of(host);
    return names.at(names.size() / 2 * static_cast<std::size_t>(cable));
  }

  void pull(int cable) {
    pulled_.push_back(cable);
    if (model_) return model_->pull(cable);
    shell("guest-cable pull " + std::to_string(cable));
  }

  void plug(int cable) {
    std::erase(pulled_, cable);
    if (model_) return model_->plug(cable);
    shell("guest-cable plug " + std::to_string(cable));
  }

  /// Makes the cable's devices go. They are still on their way out while anything has them open.
  void remove(int cable) {
    if (model_) return model_->remove(cable);
    // The command does not end until the loop has closed the devices.
    shell(ur::detail::concat("ip link delete l", cable, "a &"));
  }

  bool is_gone(int cable) const {
    if (model_) return model_->open_contexts(cable) == 0;
    return !std::filesystem::exists("/sys/class/infiniband/" + device(cable, 0)) &&
           !std::filesystem::exists("/sys/class/infiniband/" + device(cable, 1));
  }

  void restore(int cable) {
    if (model_) return model_->plug(cable);
    shell(ur::detail::concat(
        "n=", cable,
        " && ip link add l${n}a mtu 9000 type veth peer name l${n}b mtu 9000"
        " && ip address add 10.77.$n.1/24 dev l${n}a && ip address add 10.77.$n.2/24 dev l${n}b"
        " && guest-cable plug $n && rdma link add rxe$((2 * n)) type rxe netdev l${n}a"
        " && rdma link add rxe$((2 * n + 1)) type rxe netdev l${n}b"));
  }

  bool is_model() const { return model_.has_value(); }

  /// For a test that names memory which the peer has not exposed, as the model reports.
  void expect_refused_access() {
    if (!model_) return;
    const std::vector<std::string> breaches = model_->take_breaches();
    REQUIRE(breaches.size() == 1);
    CHECK(breaches[0].ends_with("may not reach"));
  }

  /// Whether this process holds nothing on any device.
  bool is_unused() const {
    if (model_) return model_->live() == model::live_objects{};
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      std::error_code closed;
      if (read_symlink(entry, closed).string().find("infiniband") != std::string::npos)
        return false;
    }
    return true;
  }

  /// The bytes that have crossed `cable`, both ways together.
  std::uint64_t carried(int cable) const {
    if (model_) return model_->carried(cable).total();
    const std::string counters = "/sys/class/net/l" + std::to_string(cable) + "a/statistics/";
    return std::stoull(ur::detail::read_attribute(counters + "rx_bytes").value()) +
           std::stoull(ur::detail::read_attribute(counters + "tx_bytes").value());
  }

 private:
  std::optional<model::fabric> model_;
  std::vector<int> pulled_;
};

/// Fills `memory` with bytes that differ with `salt` and with their place.
inline void fill_noise(std::span<std::byte> memory, std::uint64_t salt) {
  std::uint64_t state = salt;
  std::byte* const first = memory.data();
  const std::size_t size = memory.size();
  for (std::size_t at = 0; at < size; at += sizeof state) {
    state = (state * 6364136223846793005U) + 1442695040888963407U;
    std::memcpy(first + at, &state, size - at < sizeof state ? size - at : sizeof state);
  }
}

inline std::vector<std::byte> noise(std::size_t size, std::uint64_t salt) {
  std::vector<std::byte> bytes(size);
  fill_noise(bytes, salt);
  return bytes;
}

inline bool same_bytes(std::span<const std::byte> one, std::span<const std::byte> other) {
  return one.size() == other.size() &&
         (one.empty() || std::memcmp(one.data(), other.data(), one.size()) == 0);
}

}  // namespace test

/// A coroutine test with `ctx` and `cables`, run on the USB4 model and, in the guest, on soft-RoCE.
#define RIG_TEST(name) RIG_TEST_AS(name, DOCTEST_ANONYMOUS(rig_test_))
#define RIG_TEST_AS(name, body)                                       \
  static ur::task<> body(ur::context& ctx, test::rig& cables);        \
  TEST_CASE(name " (model)") {                                        \
    test::rig cables{model::cable_plan()};                            \
    test::run([&](ur::context& ctx) { return body(ctx, cables); });   \
  }                                                                   \
  TEST_CASE(name " (soft-RoCE)" * doctest::test_suite("soft-roce")) { \
    test::rig cables;                                                 \
    test::run([&](ur::context& ctx) { return body(ctx, cables); });   \
  }                                                                   \
  static ur::task<> body(ur::context& ctx, test::rig& cables)

/// The same, and also on the model of a card.
#define DEVICES_TEST(name) DEVICES_TEST_AS(name, DOCTEST_ANONYMOUS(devices_test_))
#define DEVICES_TEST_AS(name, body)                                   \
  static ur::task<> body(ur::context& ctx, test::rig& cables);        \
  TEST_CASE(name " (card model)") {                                   \
    test::rig cables{model::cable_plan{.kind = model::family::roce}}; \
    test::run([&](ur::context& ctx) { return body(ctx, cables); });   \
  }                                                                   \
  RIG_TEST_AS(name, body)

/// The same on soft-RoCE alone.
#define GUEST_TEST(name) GUEST_TEST_AS(name, DOCTEST_ANONYMOUS(guest_test_))
#define GUEST_TEST_AS(name, body)                                   \
  static ur::task<> body(ur::context& ctx, test::rig& cables);      \
  TEST_CASE((name) * doctest::test_suite("soft-roce")) {            \
    test::rig cables;                                               \
    test::run([&](ur::context& ctx) { return body(ctx, cables); }); \
  }                                                                 \
  static ur::task<> body([[maybe_unused]] ur::context& ctx, [[maybe_unused]] test::rig& cables)

/// A coroutine test with `ctx` and `fabric`, a model without cables that outlives the context.
#define MODEL_TEST(name) MODEL_TEST_AS(name, DOCTEST_ANONYMOUS(model_test_))
#define MODEL_TEST_AS(name, body)                                   \
  static ur::task<> body(ur::context& ctx, model::fabric& fabric);  \
  TEST_CASE(name) {                                                 \
    model::fabric fabric;                                           \
    test::run([&](ur::context& ctx) { return body(ctx, fabric); }); \
  }                                                                 \
  static ur::task<> body([[maybe_unused]] ur::context& ctx, model::fabric& fabric)
