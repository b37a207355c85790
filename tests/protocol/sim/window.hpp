#pragma once

#include <array>
#include <deque>
#include <optional>

#include "protocol/sim/host.hpp"

namespace sim {

/// One grant, and the writes and reads that the other host aims at it. Each half of it has one
/// operation at a time, so its contents are known, except after a write that failed.
class window : immovable {
 public:
  window(stage& world, user_memory& memory, host& owner, host& user, std::size_t half)
      : world_(&world),
        memory_(&memory),
        owner_(&owner),
        user_(&user),
        rights_(world.rng.one_in(4) ? static_cast<access>(1 + world.rng.below(2))
                                    : access::read_write),
        exposed_(&memory.lend(2 * half, allows(rights_, access::write))) {
    for (std::size_t index = 0; index < 2; ++index) {
      slots_[index].memory = exposed_->memory.subspan(index * half, half);
      slots_[index].known = world.rng.next();
      copy_bytes(user_memory::pattern(*slots_[index].known, half), slots_[index].memory.data());
    }
    id_ = owner.with_engine([&](engine& side) { return side.expose(exposed_->memory, rights_); });
  }

  host& owner() const noexcept { return *owner_; }
  host& user() const noexcept { return *user_; }

  void use(bool cancel) {
    slot& target = slots_[world_->rng.below(2)];
    start(target, !world_->rng.one_in(3), cancel);
  }

  void revoke() {
    if (std::exchange(revoking_, true)) return;
    request_params params = params_for(request_params::kind::revoke);
    params.grant = id_;
    owner_->submit(params, nullptr, [this](const operation& done) {
      world_->check(done.outcome == success, "a revoke failed");
      take_back();
    });
  }

  /// What a grant's destructor does.
  void evict() {
    revoking_ = true;
    world_->trace("host ", owner_->side, " evicts a grant");
    owner_->with_engine([&](engine& side) { side.evict(id_); });
    take_back();
  }

 private:
  struct slot {
    bytes memory;
    std::optional<std::uint64_t> known;  // The pattern that it holds.
    std::uint64_t coming = 0;            // That of the write in flight.
    bool busy = false;
    bool allowed = false;
    bool came_in_time = false;  // Whether that write was in place when the grant ended.
  };

  struct notice_state {
    request_params send;
    operation* receive = nullptr;
  };

  static constexpr std::uint64_t notice_space = 2;

  void start(slot& target, bool writing, bool cancel) {
    if (target.busy) return;
    check_contents(target);
    const bool out_of_bounds = world_->rng.one_in(16);
    request_params params =
        params_for(writing ? request_params::kind::write : request_params::kind::read);
    params.urgency = world_->rng.urgency();
    params.grant = id_;
    params.address = reinterpret_cast<std::uintptr_t>(target.memory.data());
    target.busy = true;
    target.allowed =
        !out_of_bounds && exposed_->lent && allows(rights_, writing ? access::write : access::read);
    target.coming = world_->rng.next();
    buffer& local = writing ? memory_->lend_filled(target.memory.size(), target.coming)
                            : memory_->lend(target.memory.size(), true);
    extent_vector extents = shuffled(world_->rng, maybe_split(world_->rng, local.memory));
    if (writing) fill(extents, target.coming);
    // Of a list only one extent is out of bounds, so the others may land.
    if (writing && (target.allowed || !extents.empty())) target.known.reset();
    if (out_of_bounds) {
      (extents.empty() ? params.address : extents[world_->rng.below(extents.size())].remote) +=
          exposed_->memory.size();
    }
    const bool noticed = !owner_->is_away() && world_->rng.one_in(3);
    const notice_state* notice = noticed ? &expect_notice(target, writing) : nullptr;
    const auto when_done = [this, &target, writing, notice](const operation& done) {
      // The receive of any other notice has to complete by itself.
      if (notice != nullptr && done.outcome != success) owner_->cancel_later(*notice->receive);
      used(target, writing, done);
    };
    operation& started =
        user_->submit(params, &local, when_done, extents, noticed ? &notice->send : nullptr);
    if (cancel) user_->cancel_later(started);
  }

  /// Posts the receive for the notice of the operation that is about to start on `target`.
  const notice_state& expect_notice(const slot& target, bool writing) {
    notice_state& notice = notices_.emplace_back();
    notice.send.key = {target.coming, notice_space};
    request_params params = params_for(request_params::kind::recv);
    params.key = notice.send.key;
    const auto when_done = [this, &target, writing,
                            allowed = target.allowed](const operation& done) {
      if (done.outcome != success) return;
      world_->count("notices");
      world_->check(allowed, "a notice came for an access without the right");
      const bool is_latest = target.coming == done.key.tag;
      world_->check(!writing || !is_latest || !exposed_->lent ||
                        user_memory::holds(target.memory, target.coming),
                    "wrong bytes: a notice came before its write was in place");
    };
    notice.receive = &owner_->submit(params, nullptr, when_done);
    return notice;
  }

  void check_contents(const slot& which) const {
    world_->check(!exposed_->lent || !which.known || user_memory::holds(which.memory, *which.known),
                  "wrong bytes: exposed memory changed after a write had completed");
  }

  void used(slot& target, bool writing, const operation& done) {
    target.busy = false;
    if (done.outcome == errc::access_denied) {
      world_->count("writes and reads that were denied");
      world_->check(!target.allowed || revoking_ || owner_->gave_up || id_ == 0,
                    "a rightful access was denied");
    }
    // A write that follows at once is the one that the cancelled bytes could overtake.
    if (done.outcome == errc::cancelled && writing) {
      user_->after({}, [this, &target] {
        if (world_->injecting_faults) start(target, true, false);
      });
    }
    if (done.outcome != success) return;
    world_->check(target.allowed, "an access succeeded without the right");
    if (!writing) {
      world_->check(!target.known || holds(done.memory->memory, done.extent_storage,
                                           target.memory.size(), *target.known),
                    "wrong bytes: a read");
      return;
    }
    world_->check(
        exposed_->lent ? user_memory::holds(target.memory, target.coming) : target.came_in_time,
        "wrong bytes: a write completed before it was in place");
    target.known = target.coming;
  }

  void take_back() {
    if (!exposed_->lent) return;
    for (slot& each : slots_) {
      check_contents(each);
      each.came_in_time = each.busy && user_memory::holds(each.memory, each.coming);
    }
    user_memory::take_back(*exposed_);
  }

  stage* world_;
  user_memory* memory_;
  host* owner_;
  host* user_;
  access rights_;
  buffer* exposed_;
  std::uint64_t id_ = 0;
  std::array<slot, 2> slots_;
  std::deque<notice_state> notices_;
  bool revoking_ = false;
};

}  // namespace sim
