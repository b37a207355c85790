#pragma once

// The target of one-sided writes and reads: granting, checking and revoking access.

#include <map>
#include <memory>
#include <vector>

#include <usbrdma/protocol/engine_core.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The target's side of one-sided operations: what is exposed, and the serving of the writes and
/// reads that come through a pipe.
class grant_table : immovable {
 public:
  /// Grants are numbered from `first_id`, which should be random, so that a `remote` from another
  /// channel names nothing here.
  grant_table(engine_core& core, std::uint64_t first_id) : core_(&core), next_id_(first_id) {}

  std::uint64_t expose(bytes memory, access rights) {
    if (next_id_ == 0) ++next_id_;
    exposure& grant = grants_[next_id_];
    grant.id = next_id_++;
    grant.memory = memory;
    grant.rights = rights;
    if (allows(rights, access::write)) ++writable_;
    for (const auto& each : core_->sessions.all()) {
      if (each->status() == lane_session::state::up) register_with(grant, *each);
    }
    return grant.id;
  }

  void revoke(request& revocation) {
    const auto found = grants_.find(revocation.grant);
    if (found == grants_.end()) return core_->requests.hold(revocation, success);
    exposure& grant = found->second;
    revocation.where = request::stage::waiting;
    grant.revocations.push_back(revocation);
    close(grant);
    if (grant.keys.empty()) return forget(grant);
    revoking_.add(grant, core_->now);
  }

  /// Revokes without the peer's help. The memory is safe when no session is fencing.
  void force(std::uint64_t id) {
    const auto found = grants_.find(id);
    if (found == grants_.end()) return;
    close(found->second);
    fence(found->second);
  }

  /// Refuses everything that comes through a pipe from now on.
  void close_all() {
    for (auto& [id, grant] : grants_) close(grant);
  }

  /// For a channel that has ended, whose sessions are all being fenced.
  void clear() noexcept {
    pending_.clear();
    while (!grants_.empty()) forget(grants_.begin()->second);
    writable_ = 0;
  }

  bool serves_writes() const noexcept { return writable_ > 0; }
  bool needs_ticks() const noexcept { return !revoking_.empty() || !pending_.empty(); }

  void tick() noexcept {
    std::erase_if(pending_,
                  [this](pending_key& each) { return try_announce(*each.grant, each.key); });
    while (exposure* late = revoking_.next_expired(core_->now)) fence(*late);
  }

  void on_session_up(lane_session& which) {
    for (auto& [id, grant] : grants_) register_with(grant, which);
  }

  void on_session_down(const lane_session& which) noexcept {
    if (which.traits().max_direct == 0) return;
    const auto is_its = [&](const session_registration& key) {
      return key.session_id == which.id();
    };
    for (auto& [id, grant] : grants_) std::erase_if(grant.keys, is_its);
    std::erase_if(pending_, [&](const pending_key& each) { return is_its(each.key); });
  }

  void on(const frame::revoked& revoked) {
    const auto found = grants_.find(revoked.grant);
    if (found == grants_.end()) return;
    expect(!found->second.open, "grant in a revoked");
    forget(found->second);
  }

  /// Where a write's bytes from `done` on belong: nowhere, if no grant allows it.
  bytes destination(const packet_header& write, std::size_t done) const {
    const bytes memory = memory_for(write, access::write);
    return memory.empty() ? memory : memory.subspan(done);
  }

  static void on_write(lane_session& over, bool kept) {
    if (!kept)
      over.queue({.kind = packet_kind::denied, .flags = packet_flag::prompt, .id = over.arrived()});
  }

  void on_read(lane_session& over, const packet_header& read) const {
    const bytes memory = memory_for(read, access::read);
    over.queue({.kind = packet_kind::reply,
                .flags = static_cast<std::uint8_t>(packet_flag::prompt |
                                                   (memory.empty() ? packet_flag::refused : 0)),
                .size = static_cast<std::uint32_t>(memory.size()),
                .id = read.id},
               memory);
  }

 private:
  struct session_registration {
    std::uint32_t session_id;
    std::shared_ptr<registration> entry;
  };

  struct exposure : grace_entry {
    std::uint64_t id = 0;
    bytes memory;
    access rights = access::read;
    bool open = true;
    bool announced = false;
    std::vector<session_registration> keys;  // Those that the peer has been sent.
    list<request, request> revocations;
  };

  /// A registration that is under way. Meanwhile the peer's transfers come through the pipe.
  struct pending_key {
    exposure* grant;
    session_registration key;
  };

  /// The memory that a write or read names, or nothing if no grant allows it.
  bytes memory_for(const packet_header& header, access needed) const {
    expect(header.size > 0, "size of a write or read");
    const auto found = grants_.find(header.id);
    if (found == grants_.end() || !found->second.open || !allows(found->second.rights, needed))
      return {};
    const bytes memory = found->second.memory;
    const std::uint64_t offset = header.offset - reinterpret_cast<std::uintptr_t>(memory.data());
    return fits(offset, header.size, memory.size()) ? memory.subspan(offset, header.size) : bytes();
  }

  void register_with(exposure& grant, lane_session& over) {
    if (!grant.open || grant.memory.empty() || over.traits().max_direct == 0) return;
    // A session is up a little before `on_session_up` is called, so a grant made in between is
    // registered already.
    const auto is_its = [&](const session_registration& key) {
      return key.session_id == over.id();
    };
    const auto is_pending = [&](const pending_key& each) {
      return each.grant == &grant && is_its(each.key);
    };
    if (std::ranges::any_of(grant.keys, is_its) || std::ranges::any_of(pending_, is_pending))
      return;
    session_registration key{over.id(), over.carrier().expose(grant.memory, grant.rights)};
    if (key.entry && !try_announce(grant, key)) pending_.push_back({&grant, std::move(key)});
  }

  /// Tells the peer the key, unless the device refused. False if the registration is still pending.
  bool try_announce(exposure& grant, const session_registration& key) {
    const registration::state status = key.entry->status;
    if (status != registration::state::ready) return status == registration::state::refused;
    core_->stream.put(frame::key{grant.id,
                                 reinterpret_cast<std::uintptr_t>(grant.memory.data()),
                                 grant.memory.size(),
                                 static_cast<std::uint64_t>(grant.rights),
                                 {key.session_id, key.entry->remote_key}});
    grant.announced = true;
    grant.keys.push_back(key);
    return true;
  }

  void close(exposure& grant) {
    if (!std::exchange(grant.open, false)) return;
    if (allows(grant.rights, access::write)) --writable_;
    std::erase_if(pending_, [&](const pending_key& each) { return each.grant == &grant; });
    if (grant.announced) core_->stream.put(frame::revoke{grant.id});
    for (const auto& each : core_->sessions.all()) {
      each->detach([&](const packet& sent) {
        return sent.header.kind == packet_kind::reply && sent.header.id == grant.id;
      });
    }
  }

  void fence(exposure& grant) noexcept {
    // Failing a session removes its key from `grant.keys`.
    while (!grant.keys.empty()) {
      core_->sessions.fail(*core_->sessions.find(grant.keys.back().session_id),
                           {"a grant ended without the peer's consent"});
    }
    forget(grant);
  }

  void forget(exposure& grant) noexcept {
    while (request* revocation = grant.revocations.pop_front())
      core_->requests.hold(*revocation, success);
    revoking_.remove(grant);
    grants_.erase(std::uint64_t{grant.id});
  }

  engine_core* core_;
  std::map<std::uint64_t, exposure> grants_;
  std::vector<pending_key> pending_;
  grace_list<exposure> revoking_;
  std::uint64_t next_id_;
  std::size_t writable_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
