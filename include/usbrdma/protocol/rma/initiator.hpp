#pragma once

// The initiator of one-sided writes and reads.

#include <algorithm>
#include <map>

#include <usbrdma/protocol/matching/sender.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Starts writes and reads, and keeps the keys of the peer's grants. Where the peer has sent keys
/// it checks rights and bounds itself, since a WRITE that a device refused would look like a dead
/// lane. Elsewhere the peer's engine checks.
class initiator final : transfer_owner, immovable {
 public:
  initiator(engine_core& core, sender& notices) : core_(&core), notices_(&notices) {}

  void submit(request& origin) {
    if (origin.payload().size() == 0) return succeed(origin);
    const bool is_write = origin.what == request_params::kind::write;
    const auto found = grants_.find(origin.grant);
    known_grant* grant = found != grants_.end() ? &found->second : nullptr;
    if (grant != nullptr && !grant->allows(origin, is_write ? access::write : access::read)) {
      return core_->requests.complete(origin, errc::access_denied);
    }
    if (origin.urgency == priority::urgent) core_->stripes.note_urgency();
    rma_op& work = ops_.make();
    work.owner = this;
    work.what = is_write ? transfer::kind::write : transfer::kind::read;
    work.urgency = origin.urgency;
    work.local = origin.payload();
    work.target = origin.grant;
    work.address = origin.address;
    work.origin = &origin;
    work.grant = grant;
    if (grant != nullptr) {
      work.keys = &grant->keys;
      grant->ops.push_back(work);
    }
    origin.where = request::stage::moving;
    origin.rma_transfer = &work;
    core_->stripes.start(work);
  }

  void cancel(request& origin) {
    auto& work = static_cast<rma_op&>(*origin.rma_transfer);
    // A write whose fragments have all been sent is left to finish.
    if (work.is_read() || work.unsent > 0) core_->stripes.halt(work);
    if (work.in_flight == 0) return on_drained(work);
    if (work.is_read() && work.on_devices == 0) return give_up(work);
    cancelling_.add(work, core_->now);
  }

  bool awaits_peer() const noexcept { return !cancelling_.empty(); }

  void tick() {
    while (rma_op* late = cancelling_.next_expired(core_->now)) give_up(*late);
  }

  void on(const frame::key& key) {
    expect(key.rights >= 1 && key.rights <= 3, "rights of a grant");
    if (grants_.size() >= limits::known_grants && !grants_.contains(key.grant)) return;
    known_grant& grant = grants_[key.grant];
    expect(!grant.revoked, "grant in a key");
    grant.address = key.address;
    grant.size = key.size;
    grant.rights = static_cast<access>(key.rights);
    if (grant.keys.entries().size() == limits::direct_sessions) {
      grant.keys.erase_if(
          [this](session_rkey old) { return core_->sessions.find(old.session_id) == nullptr; });
    }
    grant.keys.add(key.entry);
  }

  void on(const frame::revoke& revoke) {
    const auto found = grants_.find(revoke.grant);
    if (found == grants_.end()) return core_->stream.put(frame::revoked{revoke.grant});
    known_grant& grant = found->second;
    expect(!grant.revoked, "grant in a revoke");
    for (rma_op& work : grant.ops) {
      work.denied |= work.unsent > 0;
      if (work.denied) core_->stripes.halt(work);
      if (work.in_flight == 0) on_drained(work);
    }
    // What is in flight may finish. If it has to be replayed, it goes by pipe and is refused.
    grant.keys = {};
    grant.revoked = true;
    confirm_if_unused(revoke.grant, grant);
  }

 private:
  struct known_grant;

  /// A write or a read. It outlives its request if fragments are in flight when that is cancelled.
  struct rma_op : transfer, grace_entry, list_node<rma_op> {
    request* origin = nullptr;
    known_grant* grant = nullptr;
  };

  struct known_grant {
    bool allows(const request& origin, access needed) const noexcept {
      if (revoked || !detail::allows(rights, needed)) return false;
      const std::uint64_t start = origin.address - address;
      if (origin.extents.empty()) return fits(start, origin.buffer.size(), size);
      return std::ranges::all_of(origin.extents, [&](const byte_extent& each) {
        return fits(start + each.remote, each.local.size(), size);
      });
    }

    std::uint64_t address = 0;
    std::uint64_t size = 0;
    access rights = access::read;
    bool revoked = false;
    key_set keys;
    list<rma_op, rma_op> ops;
  };

  void give_up(rma_op& work) {
    core_->stripes.halt(work);
    core_->stripes.abandon(work);
    core_->requests.hold(*std::exchange(work.origin, nullptr), errc::cancelled);
    if (work.in_flight == 0) on_drained(work);
  }

  void on_drained(transfer& drained) override {
    auto& work = static_cast<rma_op&>(drained);
    if (work.origin != nullptr && work.halted) {
      core_->requests.complete(*work.origin, work.denied ? errc::access_denied : errc::cancelled);
    } else if (work.origin != nullptr) {
      succeed(*work.origin);
    }
    if (work.grant != nullptr) {
      work.grant->ops.erase(work);
      confirm_if_unused(work.target, *work.grant);
    }
    cancelling_.remove(work);
    ops_.recycle(work);
  }

  /// Every byte is in place, and no copy of one can still land. So a notice may take any lane.
  void succeed(request& origin) {
    if (origin.notice == nullptr) return core_->requests.complete(origin, success);
    if (origin.cancelled) return core_->requests.complete(origin, errc::cancelled);
    static_cast<request_params&>(origin) = *std::exchange(origin.notice, nullptr);
    origin.extents = {};
    notices_->enqueue(origin);
  }

  void confirm_if_unused(std::uint64_t id, const known_grant& grant) {
    if (!grant.revoked || !grant.ops.empty()) return;
    grants_.erase(id);
    core_->stream.put(frame::revoked{id});
  }

  engine_core* core_;
  sender* notices_;
  pool<rma_op> ops_{128};
  grace_list<rma_op> cancelling_;
  std::map<std::uint64_t, known_grant> grants_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
