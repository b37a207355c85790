#pragma once

// The bootstrap: a tree of TCP channels over which ranks exchange data before they are a group.
//
// Each rank connects to its coordinator. Once accepted it listens on the same port itself, for
// ranks that cannot reach any rank nearer to rank 0. That makes a tree with rank 0 at its root.
// Each round is an all-gather: every rank sends its contribution up the tree, and rank 0 sends the
// result down. If anything fails, rank 0 sends an abort down, so all ranks report the same cause.

#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/group/detail/bootstrap/connection.hpp>
#include <usbrdma/group/detail/bootstrap/coordinator_search.hpp>
#include <usbrdma/group/detail/bootstrap/rendezvous.hpp>
#include <usbrdma/group/detail/bootstrap/root.hpp>
#include <usbrdma/group/detail/launch/join_settings.hpp>
#include <usbrdma/group/options.hpp>
#include <usbrdma/io/timeout.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class bootstrap final : public rendezvous {
 public:
  /// The bootstrap ends after `rounds` calls of `all_gather`.
  bootstrap(context& owner, const join_settings& self, std::string name, std::uint64_t join_id,
            int rounds)
      : owner_(&owner),
        self_(&self),
        name_(std::move(name)),
        join_id_(join_id),
        rounds_(rounds),
        deadline_(start_ + self.timeout),
        options_(self.channel),
        search_(owner, self, options_) {
    options_.lanes = "tcp";  // The lanes that may carry data need not lead to the coordinator.
    options_.on_lane_event = nullptr;
    options_.id = rank_title(self.rank, name_);
  }

  /// Runs `steps`, which calls `all_gather`. If it fails on any rank, all throw the same error.
  task<> run(task<> steps) {
    const environment* env = co_await this_environment{};
    nursery tasks(*env);
    cancel_source steps_stop(&tasks.stop());
    tasks_ = &tasks;
    steps_stop_ = &steps_stop;
    tasks.start(watch_deadline(), nullptr);
    tasks.start(warn_if_late(), nullptr);
    tasks.start(run_steps(std::move(steps)), nullptr, steps_stop);
    co_await tasks.join();
    if (failure_) throw error(*failure_);
    if (stage_ != stage::over) throw cancellation("join");
  }

  task<per_rank<std::string>> all_gather(std::string own) override {
    const int round = round_;
    if (round == 0) {
      co_await join_tree(std::move(own));
    } else {
      send_up({bootstrap_message::kind::contribution, 0, join_id_, std::move(own)});
    }
    co_await wait_until(changed_, [this, round] { return round_ > round; });
    co_return std::move(round_result_);
  }

  /// How many rounds have ended.
  int round() const noexcept { return round_; }

  bool is_at_coordinator(int rank, const rank_info& info) const override {
    return rank_title(rank, info.where.name) == parent_name_;
  }

  const std::vector<socket_address>& coordinator() const noexcept override {
    return search_.addresses();
  }

  task<> resolve_coordinator() override { return search_.resolve_names(*tasks_); }

 private:
  enum class stage : std::uint8_t { open, awaiting_abort, over };

  static constexpr std::chrono::seconds grace{3};
  static constexpr std::size_t longest_join_request = std::size_t{1} << 17;
  static constexpr std::size_t max_connections = std::size_t{4} * max_ranks;

  task<> run_steps(task<> steps) {
    try {
      co_await std::move(steps);
      finish();
    } catch (const error& failure) {
      if (steps_stop_->cancelled()) co_return;
      const std::string text = concat("join: ", options_.id, ": ", failure.what());
      const error own(failure.code(), text);
      request_abort(bootstrap_message::of(bootstrap_message::kind::rank_failed, own), own);
    }
  }

  task<> watch_deadline() {
    co_await wait_until(changed_, [this] { return stage_ != stage::open; }, deadline_);
    if (stage_ == stage::open) {
      const std::string why =
          parent_ != nullptr ? concat(parent_name_, " does not answer") : search_.problem();
      const error alone(errc::timed_out,
                        concat("join: rank ", self_->rank, " did not reach rank 0 at ",
                               self_->coordinator, " within ", self_->timeout, ": ", why));
      request_abort({bootstrap_message::kind::timeout, 0, join_id_, concat(self_->timeout)}, alone);
    }
    co_await wait_until(changed_, [this] { return stage_ == stage::over; }, clock::now() + grace);
    if (own_failure_) fail(*own_failure_);
    const time_point flush_deadline = failure_ ? clock::now() + grace : never;
    co_await wait_until(changed_, [this] { return connections_.empty(); }, flush_deadline);
    tasks_->stop().cancel();
  }

  /// Asks rank 0 to abort the join on all ranks. Fails with `own` if no abort comes back.
  void request_abort(const bootstrap_message& request, const error& own) {
    if (stage_ != stage::open) return;
    if (!root_ && parent_ == nullptr) return fail(own);
    stage_ = stage::awaiting_abort;
    own_failure_ = own;
    changed_.notify_all();
    send_up(request);
  }

  void fail(const error& cause) {
    if (stage_ == stage::over) return;
    failure_ = cause;
    send_down(bootstrap_message::of(bootstrap_message::kind::abort, cause));
    steps_stop_->cancel();
    finish();
  }

  void finish() noexcept {
    stage_ = stage::over;
    stop_listening();
    for (bootstrap_connection& connection : connections_) connection.end();
    changed_.notify_all();
  }

  task<> join_tree(std::string own) {
    contribution_ = std::move(own);
    if (self_->rank == 0) co_return co_await become_root();
    while (round_ == 0) {
      coordinator_search::contact parent = co_await search_.find();
      co_await try_join(std::move(parent));
    }
  }

  task<> become_root() {
    for (duration pause = std::chrono::milliseconds(1);; pause += pause / 2) {
      for (std::size_t port = 0; port < self_->ports.size(); ++port) {
        if (start_listening(port)) {
          root_.emplace(self_->size);
          co_return send_up(join_message(port));
        }
        // The port may be held by another process that claims rank 0, which must be reported.
        std::optional<coordinator_search::contact> holder = co_await search_.find_holder(port);
        if (holder) co_await try_join(std::move(*holder));
        if (round_ > 0) co_return;
      }
      if (!found_other_job_ && clock::now() - start_ > grace) {
        const std::size_t more = self_->ports.size() - 1;
        throw error(errc::address_in_use,
                    concat("another program listens on the port of ", self_->coordinator,
                           more == 0 ? "" : concat(", and the next ", more, " are in use too")));
      }
      pause = std::min<duration>(pause, std::chrono::milliseconds(200));
      co_await sleep(pause);
    }
  }

  std::string job_at(std::size_t port) const { return self_->job + self_->ports[port].job_suffix; }

  bootstrap_message join_message(std::size_t port) const {
    const join_request fields{job_at(port), self_->size, name_, contribution_};
    return {bootstrap_message::kind::join, self_->rank, join_id_, fields.encode()};
  }

  task<> warn_if_late() {
    co_await sleep(grace);
    while (parent_ != nullptr && round_ == 0) co_await changed_.wait();
    if (root_ || round_ > 0 || stage_ != stage::open) co_return;
    log(log_level::warn, "rank ", self_->rank,
        " still waits for its coordinator: ", search_.problem());
  }

  /// Asks `parent` to take this rank. Ends when the first round ends or this attempt fails.
  task<> try_join(coordinator_search::contact parent) {
    parent_name_ = parent.link.peer_id();
    parent_problem_ = concat(parent_name_, " went away");
    parent_ = &connections_.emplace_back(std::move(parent.link));
    parent_->post(join_message(parent.place->port_index).encode());
    is_accepted_ = false;
    tasks_->start(serve(*parent_), nullptr);
    if (search_.has_choice()) {
      co_await wait_until(
          changed_, [this] { return is_accepted_ || parent_ == nullptr; },
          clock::now() + coordinator_search::patience);
      if (!is_accepted_ && parent_ != nullptr) {
        parent_problem_ = concat("the port is held by ", parent_name_, ", which is no rank");
        on_connection_lost(*parent_);
      }
    }
    co_await wait_until(changed_, [this] { return round_ > 0 || parent_ == nullptr; });
    search_.pass_over(*parent.place, parent_problem_);
  }

  /// False if the port is taken, as it is for all but one of the ranks on a machine.
  bool start_listening(std::size_t port) {
    // Numeric addresses, so that listening fails at once if it must.
    const std::uint16_t number = self_->ports[port].number;
    std::vector<std::string> addresses;
    for (const socket_address& each : search_.primary_addresses())
      addresses.push_back((port == 0 ? each : each.with_port(number)).text());
    if (!self_->local) addresses = {wildcard_address(number)};
    try {
      listener_ = std::make_shared<listener>(
          listen_avoiding(*owner_, addresses, options_, self_->port_numbers()));
    } catch (const error& failure) {
      if (failure.code() == errc::address_in_use) return false;
      throw;
    }
    listening_port_ = port;
    tasks_->start(accept_children(listener_), nullptr);
    return true;
  }

  void stop_listening() noexcept {
    if (listener_) std::exchange(listener_, nullptr)->close();
    for (bootstrap_connection& connection : connections_) {
      if (&connection != parent_ && connection.join_ids.empty()) connection.end();
    }
  }

  task<> accept_children(std::shared_ptr<listener> listening) {
    try {
      for (;;) {
        channel link = co_await listening->accept();
        if (listening != listener_ || connections_.size() >= max_connections) continue;
        tasks_->start(serve(connections_.emplace_back(std::move(link))), nullptr);
      }
    } catch (const error& failure) {
      if (listening == listener_ && !tasks_->stop().cancelled()) {
        request_abort(bootstrap_message::of(bootstrap_message::kind::rank_failed, failure),
                      failure);
      }
    }
  }

  task<> serve(bootstrap_connection& connection) {
    const environment* env = co_await this_environment{};
    nursery directions(*env);
    directions.start(connection.deliver(), nullptr);
    directions.start(read(connection), nullptr);
    try {
      co_await directions.join();
    } catch (const error& failure) {
      log(log_level::debug, "rank ", self_->rank, " ends a bootstrap connection: ", failure.what());
    }
    if (!tasks_->stop().cancelled()) on_connection_lost(connection);
    if (&connection == parent_) parent_ = nullptr;
    connections_.remove_if(
        [&connection](const bootstrap_connection& each) { return &each == &connection; });
    changed_.notify_all();
  }

  task<> read(bootstrap_connection& connection) {
    const bool from_parent = &connection == parent_;
    try {
      while (!connection.ending()) {
        const bool known = from_parent || !connection.join_ids.empty();
        const bootstrap_message message =
            co_await connection.next(known ? bootstrap_message::longest : longest_join_request);
        if (connection.ending()) break;
        if (from_parent) on_parent_message(message);
        if (!from_parent) on_child_message(connection, message);
      }
    } catch (const error& failure) {
      if (tasks_->stop().cancelled()) co_return;
      if (failure.code() == errc::version_mismatch && from_parent) fail(failure);
      if (failure.code() == errc::version_mismatch) connection.post(bootstrap_message{}.encode());
      on_connection_lost(connection);
    }
  }

  void on_connection_lost(bootstrap_connection& connection) {
    connection.end();
    if (stage_ == stage::over || round_ == rounds_) return;
    for (const std::uint64_t join_id : std::exchange(connection.join_ids, {})) {
      send_up({bootstrap_message::kind::rank_lost, 0, join_id, {}});
    }
    if (&connection != parent_) return;
    parent_ = nullptr;
    if (round_ > 0) {
      return fail(
          {errc::peer_lost, concat("join: ", parent_name_, " was lost while the group formed")});
    }
    // Disconnect our children, so that they send their join requests again, as this rank will.
    stop_listening();
    for (bootstrap_connection& each : connections_) each.end();
    changed_.notify_all();
  }

  void on_child_message(bootstrap_connection& connection, const bootstrap_message& message) {
    if (connection.join_ids.empty()) {
      if (message.what != bootstrap_message::kind::join) {
        throw record_reader::bad("kind", "is not a join request");
      }
      const bool ours = join_request::decode(message.text).job == job_at(listening_port_);
      const auto reply =
          ours ? bootstrap_message::kind::accepted : bootstrap_message::kind::wrong_job;
      connection.post(bootstrap_message{reply, 0, 0, {}}.encode());
      if (!ours) return connection.end();
    }
    if (message.what == bootstrap_message::kind::join) {
      connection.join_ids.push_back(message.join_id);
    }
    if (message.what == bootstrap_message::kind::rank_lost) {
      std::erase(connection.join_ids, message.join_id);
    }
    if (connection.join_ids.size() > max_connections) {
      throw record_reader::bad("join id", "is one too many");
    }
    send_up(message);
  }

  void on_parent_message(const bootstrap_message& message) {
    switch (message.what) {
      case bootstrap_message::kind::accepted:
        is_accepted_ = true;
        changed_.notify_all();
        if (!self_->local && round_ == 0 && !listener_) start_listening(0);
        return;
      case bootstrap_message::kind::wrong_job:
        found_other_job_ = true;
        parent_problem_ = concat("the port is held by ", parent_name_, " of another job");
        return on_connection_lost(*parent_);
      case bootstrap_message::kind::claim_query:
        send_down(message);
        if (message.number == self_->rank) {
          send_up({bootstrap_message::kind::claim_reply, 0, join_id_, {}});
        }
        return;
      case bootstrap_message::kind::round_result: return on_round_result(message);
      case bootstrap_message::kind::abort: return fail(message.failure());
      default: throw record_reader::bad("kind", "is not one that comes from rank 0");
    }
  }

  void on_round_result(const bootstrap_message& message) {
    record_reader contributions(message.text);
    round_result_ = per_rank<std::string>(self_->size);
    for (std::string& each : round_result_) {
      each = contributions.get_text("contribution", bootstrap_message::longest);
    }
    send_down(message);
    stop_listening();
    ++round_;
    changed_.notify_all();
  }

  void send_up(const bootstrap_message& message) {
    if (parent_ != nullptr) return parent_->post(message.encode());
    if (!root_ || stage_ == stage::over || round_ == rounds_) return;
    if (const std::optional<bootstrap_message> reply = root_->handle(message)) {
      on_parent_message(*reply);
    }
  }

  void send_down(const bootstrap_message& message) {
    const std::shared_ptr<const std::string> encoded = message.encode();
    for (bootstrap_connection& connection : connections_) {
      if (!connection.join_ids.empty()) connection.post(encoded);
    }
  }

  context* owner_;
  const join_settings* self_;
  std::string name_;
  std::uint64_t join_id_;
  int rounds_;
  time_point start_ = clock::now();
  time_point deadline_;
  channel_options options_;
  coordinator_search search_;
  std::string contribution_;  // To the first round.

  nursery* tasks_ = nullptr;
  cancel_source* steps_stop_ = nullptr;
  std::optional<bootstrap_root> root_;
  std::shared_ptr<listener> listener_;
  std::size_t listening_port_ = 0;  // An index into the settings' ports.
  std::list<bootstrap_connection> connections_;
  bootstrap_connection* parent_ = nullptr;
  std::string parent_name_;
  std::string parent_problem_;  // What to report if the parent is lost.
  bool is_accepted_ = false;
  bool found_other_job_ = false;

  stage stage_ = stage::open;
  int round_ = 0;
  per_rank<std::string> round_result_;
  std::optional<error> own_failure_;
  std::optional<error> failure_;
  signal changed_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
