#pragma once

#include <map>
#include <memory>
#include <vector>

#include <usbrdma/protocol/machinery.hpp>

namespace usbrdma::detail {

/// The target's side of one-sided operations: what is exposed, and the serving of the writes and
/// reads that come through a pipe.
class grant_table : immovable {
 public:
  /// Grants are numbered from `first_id`, which should be random, so that a `remote` from another
  /// channel names nothing here.
  grant_table(machinery& below, std::uint64_t first_id) : below_(&below), next_id_(first_id) {}

  std::uint64_t expose(bytes memory, access rights) {
    if (next_id_ == 0) ++next_id_;
    exposure& grant = grants_[next_id_];
    grant.id = next_id_++;
    grant.memory = memory;
    grant.rights = rights;
    if (allows(rights, access::write)) ++writable_;
    for (const auto& each : below_->links.all()) {
      if (each->status() == link::state::up) give_key(grant, *each);
    }
    return grant.id;
  }

  void revoke(request& revocation) {
    const auto found = grants_.find(revocation.grant);
    if (found == grants_.end()) return below_->requests.hold(revocation, success);
    exposure& grant = found->second;
    revocation.where = request::stage::waiting;
    grant.revocations.push_back(revocation);
    close(grant);
    if (grant.keyed_links.empty()) return forget(grant);
    revoking_.add(grant, below_->now);
  }

  /// Revokes without the peer's help. The memory is safe when no link is fencing.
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

  /// For a channel that has ended, whose links are all being fenced.
  void clear() noexcept {
    while (!grants_.empty()) forget(grants_.begin()->second);
    writable_ = 0;
  }

  bool serves_writes() const noexcept { return writable_ > 0; }
  bool awaits_peer() const noexcept { return !revoking_.empty(); }

  void tick() noexcept {
    while (exposure* late = revoking_.next_expired(below_->now)) fence(*late);
  }

  void on_link_up(link& which) {
    for (auto& [id, grant] : grants_) give_key(grant, which);
  }

  void on_link_down(const link& which) noexcept {
    if (which.traits().max_direct == 0) return;
    for (auto& [id, grant] : grants_) {
      const auto at = std::find(grant.keyed_links.begin(), grant.keyed_links.end(), which.id());
      if (at == grant.keyed_links.end()) continue;
      grant.registrations.erase(grant.registrations.begin() + (at - grant.keyed_links.begin()));
      grant.keyed_links.erase(at);
    }
  }

  void on(const frame::revoked& revoked) {
    const auto found = grants_.find(revoked.grant);
    if (found == grants_.end()) return;
    expect(!found->second.open, "grant in a revoked");
    forget(found->second);
  }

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

  static void on_write(link& over, bool kept) {
    if (!kept)
      over.queue({.kind = packet_kind::denied, .flags = packet_flag::prompt, .id = over.arrived()});
  }

  void on_read(link& over, const packet_header& read) const {
    const bytes memory = memory_for(read, access::read);
    over.bytes_sent += memory.size();
    over.queue({.kind = packet_kind::reply,
                .flags = static_cast<std::uint8_t>(packet_flag::prompt |
                                                   (memory.empty() ? packet_flag::refused : 0)),
                .size = static_cast<std::uint32_t>(memory.size()),
                .id = read.id},
               memory);
  }

 private:
  struct exposure : overdue {
    std::uint64_t id = 0;
    bytes memory;
    access rights = access::read;
    bool open = true;
    bool announced = false;
    // The links that have a key, and beside each the registration that it is good for.
    std::vector<std::uint32_t> keyed_links;
    std::vector<std::shared_ptr<registration>> registrations;
    list<request, request> revocations;
  };

  void give_key(exposure& grant, link& over) {
    if (!grant.open || grant.memory.empty() || over.traits().max_direct == 0) return;
    if (std::find(grant.keyed_links.begin(), grant.keyed_links.end(), over.id()) !=
        grant.keyed_links.end())
      return;
    std::shared_ptr<registration> entry =
        over.carrier().expose(grant.memory, grant.rights, grant.registrations);
    if (!entry) return;
    below_->stream.put(frame::key{grant.id,
                                  reinterpret_cast<std::uintptr_t>(grant.memory.data()),
                                  grant.memory.size(),
                                  static_cast<std::uint64_t>(grant.rights),
                                  {over.id(), entry->remote_key}});
    grant.announced = true;
    grant.keyed_links.push_back(over.id());
    grant.registrations.push_back(std::move(entry));
  }

  void close(exposure& grant) {
    if (!std::exchange(grant.open, false)) return;
    if (allows(grant.rights, access::write)) --writable_;
    if (grant.announced) below_->stream.put(frame::revoke{grant.id});
    for (const auto& each : below_->links.all()) {
      each->detach([&](const packet& sent) {
        return sent.header.kind == packet_kind::reply && sent.header.id == grant.id;
      });
    }
  }

  void fence(exposure& grant) noexcept {
    // Failing a link takes it out of the list.
    while (!grant.keyed_links.empty()) {
      below_->links.fail(*below_->links.find(grant.keyed_links.back()),
                         "a grant ended without the peer's consent");
    }
    forget(grant);
  }

  void forget(exposure& grant) noexcept {
    while (request* revocation = grant.revocations.pop_front())
      below_->requests.hold(*revocation, success);
    revoking_.remove(grant);
    grants_.erase(std::uint64_t{grant.id});
  }

  machinery* below_;
  std::map<std::uint64_t, exposure> grants_;
  grace_list<exposure> revoking_;
  std::uint64_t next_id_;
  std::size_t writable_ = 0;
};

}  // namespace usbrdma::detail
