#pragma once

// Finds a rank's coordinator among all the addresses and ports at which it may be.

#include <algorithm>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/group/detail/bootstrap/reach.hpp>
#include <usbrdma/group/detail/launch/join_settings.hpp>
#include <usbrdma/io/timeout.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Each name is resolved, and each address dialled, again and again at a pace of its own. So one
/// that is silent holds up no other.
class coordinator_search : immovable {
 public:
  /// How long a process at a derived port has to show that it is a rank of this job.
  static constexpr duration patience = std::chrono::seconds(3);

  /// An address at one of `join_settings::ports`.
  struct candidate {
    socket_address address;
    std::size_t port_index = 0;
    time_point not_before;
    duration pause = std::chrono::milliseconds(1);
    std::optional<error> failure;
  };

  struct contact {
    channel link;
    candidate* place;
  };

  coordinator_search(context& owner, const join_settings& self, const channel_options& options)
      : owner_(&owner), self_(&self), options_(&options) {}

  /// The addresses that are known so far, at the first port.
  const std::vector<socket_address>& addresses() const noexcept { return addresses_; }

  /// The first address of each name.
  const std::vector<socket_address>& primary_addresses() const noexcept { return primary_; }

  bool has_choice() const noexcept { return candidates_.size() > 1; }

  /// Starts to resolve the names in `tasks`, and waits until this rank can go on.
  task<> resolve_names(nursery& tasks) {
    const std::vector<std::string_view> names = split(self_->coordinator, ',');
    untried_names_ = names.size();
    for (const std::string_view name : names) tasks.start(resolve_name(std::string(name)), nullptr);
    // Rank 0 needs only the port, and may not know the name that the others have for it.
    const auto suffices = [this] {
      if (self_->local && untried_names_ > 0) return false;
      return !addresses_.empty() || (self_->rank == 0 && untried_names_ == 0);
    };
    co_await wait_until(changed_, suffices);
  }

  /// Yields a channel to whichever candidate answers first. It throws only what trying again would
  /// not mend.
  task<contact> find() {
    const environment* env = co_await this_environment{};
    nursery dials(*env);
    std::optional<contact> found;
    dials.start(dial_all(dials, found), nullptr);
    co_await dials.join();
    if (!found) throw cancellation("join");
    co_return std::move(*found);
  }

  /// For rank 0, which has found a port in use: a channel to the process that holds it, if any.
  task<std::optional<contact>> find_holder(std::size_t port_index) {
    for (candidate& each : candidates_) {
      if (each.port_index != port_index) continue;
      task<std::optional<contact>> holder = dial(each);
      if (!has_choice()) co_return co_await std::move(holder);
      auto found = co_await attempt(with_timeout(std::move(holder), holder_limit));
      if (found.code() == errc::timed_out) break;
      if (found.value()) co_return std::move(found).value();
    }
    co_return std::nullopt;
  }

  /// The process at `place` is not the coordinator, or no longer is. The others go first for now.
  void pass_over(candidate& place, std::string_view why) {
    place.failure.emplace(errc::peer_lost, std::string(why));
    if (!has_choice()) return delay(place, retry_pause);
    place.pause = std::max(place.pause, fallback_delay);
    delay(place, patience);
  }

  /// Why no coordinator has been found.
  std::string problem() const {
    std::vector<std::string> reasons;
    if (!name_problem_.empty()) reasons.push_back(name_problem_);
    for (const candidate& each : candidates_) {
      // Nothing is expected at the later ports.
      if (!each.failure || (each.port_index > 0 && !is_refusal(*each.failure))) continue;
      if (reasons.size() < max_reasons) reasons.emplace_back(each.failure->what());
    }
    std::string text;
    for (const std::string& reason : reasons) text += concat(text.empty() ? "" : "; ", reason);
    return text.empty() ? "it does not answer" : text;
  }

 private:
  static constexpr duration retry_pause = std::chrono::milliseconds(200);
  static constexpr duration address_delay = std::chrono::milliseconds(25);
  /// The later ports may be those of other programs, so the first has this much time to itself.
  static constexpr duration fallback_delay = std::chrono::milliseconds(500);
  static constexpr duration holder_limit = std::chrono::seconds(1);
  static constexpr std::size_t max_addresses = 64;
  static constexpr std::size_t max_reasons = 4;

  static void delay(candidate& place, duration longest) noexcept {
    place.pause = std::min(place.pause + (place.pause / 2), longest);
    place.not_before = clock::now() + place.pause;
  }

  // A name may resolve only once its machine has started.
  task<> resolve_name(std::string name) {
    for (bool is_first = true;; is_first = false) {
      const result<std::vector<socket_address>> found = co_await attempt(resolve(name));
      if (found.code() == errc::host_not_found) {
        name_problem_ = found.error().what();
      } else {
        add(found.value());
        if (!is_first) name_problem_.clear();
      }
      if (is_first) --untried_names_;
      changed_.notify_all();
      if (found || self_->rank == 0) co_return;
      co_await sleep(std::chrono::milliseconds(500));
    }
  }

  void add(const std::vector<socket_address>& found) {
    primary_.push_back(found.front());
    for (const socket_address& address : found) {
      if (std::ranges::count(addresses_, address) != 0 || addresses_.size() == max_addresses)
        continue;
      const time_point start = clock::now() + (std::ssize(addresses_) * address_delay);
      addresses_.push_back(address);
      for (std::size_t index = 0; index < self_->ports.size(); ++index) {
        candidate& added = candidates_.emplace_back();
        added.address = index == 0 ? address : address.with_port(self_->ports[index].number);
        added.port_index = index;
        added.not_before = index == 0 ? start : start + fallback_delay;
        if (index > 0) added.pause = fallback_delay;
      }
    }
  }

  task<> dial_all(nursery& dials, std::optional<contact>& found) {
    for (std::size_t started = 0;;) {
      auto next = std::next(candidates_.begin(), static_cast<std::ptrdiff_t>(started));
      for (; next != candidates_.end(); ++next, ++started)
        dials.start(keep_dialling(*next, dials, found), nullptr);
      co_await changed_.wait();
    }
  }

  task<> keep_dialling(candidate& place, nursery& dials, std::optional<contact>& found) {
    while (!found) {
      co_await sleep(saturate(place.not_before - clock::now()));
      std::optional<contact> reached = co_await dial(place);
      if (!reached) delay(place, place.port_index == 0 ? retry_pause : fallback_delay);
      if (!found) found = std::move(reached);
    }
    dials.stop().cancel();
  }

  task<std::optional<contact>> dial(candidate& place) {
    const std::string address = place.address.text();
    result<channel> link = co_await attempt(connect(*owner_, address, *options_));
    if (link) co_return contact{std::move(link).value(), &place};
    if (is_final(link.error(), place)) throw error(link.error());
    place.failure = link.error();
    co_return std::nullopt;
  }

  bool is_final(const error& failure, const candidate& place) const {
    if (failure.code() == errc::cancelled || failure.code() == errc::invalid_argument) return true;
    // TCP is allowed, so `no_lane` only means that the listener closed during the handshake.
    if (!is_refusal(failure) || failure.code() == errc::no_lane) return false;
    if (self_->ports.size() == 1) return true;
    // Another job, with another key, may hold a derived port. Rank 0 then soon takes the next.
    return self_->rank != 0 && place.port_index == 0 && clock::now() - start_ > patience;
  }

  context* owner_;
  const join_settings* self_;
  const channel_options* options_;
  time_point start_ = clock::now();
  std::size_t untried_names_ = 0;
  std::string name_problem_;
  std::vector<socket_address> addresses_;
  std::vector<socket_address> primary_;
  std::list<candidate> candidates_;
  signal changed_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
