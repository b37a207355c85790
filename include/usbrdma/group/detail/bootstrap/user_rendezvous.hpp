#pragma once

// The rendezvous through `join_options::exchange`.
//
// Each message starts with its sender's rank and size, and says whether it has failed. A rank that
// fails takes part in one more round, so that the others end with its error.

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/core/result.hpp>
#include <usbrdma/group/detail/bootstrap/rendezvous.hpp>
#include <usbrdma/group/detail/launch/join_settings.hpp>
#include <usbrdma/group/options.hpp>
#include <usbrdma/io/timeout.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class user_rendezvous final : public rendezvous {
 public:
  user_rendezvous(const join_settings& self, const join_options& options, std::string name)
      : self_(&self), options_(&options), name_(std::move(name)) {}

  /// Runs `steps` in what is left of the time for `join`.
  task<> run(task<> steps) {
    const result<> outcome =
        co_await attempt(with_timeout(std::move(steps), deadline_ - clock::now()));
    if (outcome) co_return;
    if (outcome.code() == errc::timed_out && clock::now() >= deadline_) {
      throw error(
          errc::timed_out,
          concat("join: not every rank ", rounds_ == 0 ? "arrived" : "finished connecting",
                 " within ", self_->timeout,
                 rounds_ == 0 ? ""
                              : ". Behind a firewall, set USBRDMA_PORTS to ports that it admits"));
    }
    if (is_in_round_ || outcome.code() == errc::cancelled) outcome.value();
    const error own(outcome.code(),
                    concat("join: ", rank_title(self_->rank, name_), ": ", outcome.error().what()));
    record_writer message = header();
    message.put(std::uint8_t{1}).put(own);
    task<std::vector<std::string>> report = options_->exchange(message.data());
    const auto reported = co_await attempt(with_timeout(std::move(report), grace));
    if (!reported) log(log_level::info, "the other ranks were not told: ", reported.error().what());
    throw error(own);
  }

  /// A round that sets `self.local` if all ranks have the same `machine`.
  task<> find_locality(join_settings& self, std::string machine) {
    const per_rank<std::string> machines = co_await all_gather(machine);
    self.local = std::ranges::count(machines, machine) == self.size;
  }

  task<per_rank<std::string>> all_gather(std::string own) override {
    is_in_round_ = true;
    record_writer message = header();
    message.put(std::uint8_t{0}).put(own);
    task<std::vector<std::string>> round = options_->exchange(message.data());
    std::vector<std::string> messages = co_await std::move(round);
    if (std::ssize(messages) != self_->size) {
      throw error(errc::invalid_argument, concat("join: the exchange gave ", messages.size(),
                                                 " messages for ", self_->size, " ranks"));
    }
    per_rank<std::string> contributions;
    for (std::string& each : messages)
      contributions.push_back(open(contributions.ranks(), std::move(each)));
    is_in_round_ = false;
    ++rounds_;
    co_return contributions;
  }

  task<> resolve_coordinator() override {
    if (self_->local || self_->coordinator.empty()) co_return;
    for (const std::string_view name : split(self_->coordinator, ',')) {
      task<std::vector<socket_address>> lookup = resolve(std::string(name));
      const auto found = co_await attempt(std::move(lookup));
      if (found.code() == errc::host_not_found) {
        log(log_level::info, "join looks for no routes: ", found.error().what());
        continue;
      }
      coordinator_.insert(coordinator_.end(), found.value().begin(), found.value().end());
    }
  }

  const std::vector<socket_address>& coordinator() const noexcept override { return coordinator_; }

  /// A rank that reaches the coordinator on loopback is on its machine.
  bool is_at_coordinator(int rank, const rank_info& info) const override {
    return rank == 0 && info.routed == socket_address::octets{};
  }

 private:
  static constexpr std::chrono::seconds grace{3};

  record_writer header() const {
    record_writer fields;
    fields.put(group_version).put(std::int32_t{self_->rank}).put(std::int32_t{self_->size});
    return fields;
  }

  std::string open(int rank, std::string message) const {
    record_reader fields(std::move(message));
    if (const auto version = fields.get<std::uint32_t>("version"); version != group_version)
      throw group_version_mismatch(concat("rank ", rank), version);
    const auto claimed = fields.get<std::int32_t>("rank");
    const auto size = fields.get<std::int32_t>("size");
    if (claimed != rank || size != self_->size) {
      throw error(errc::invalid_argument,
                  concat("join: the exchange gave the message of rank ", claimed, " of ", size,
                         " as that of rank ", rank, " of ", self_->size));
    }
    if (fields.get<std::uint8_t>("failed", 1) != 0) throw fields.get_error();
    return fields.get_text("contribution", fields.data().size());
  }

  const join_settings* self_;
  const join_options* options_;
  std::string name_;
  time_point deadline_ = clock::now() + self_->timeout;
  std::vector<socket_address> coordinator_;
  int rounds_ = 0;
  bool is_in_round_ = false;  // A failure in a round is the exchange's, or is seen by all ranks.
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
