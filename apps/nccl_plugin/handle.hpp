#pragma once

// The 128 bytes that the host carries from a listener to whoever connects to it.

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "network.hpp"

namespace nccl {

/// The version of the handle and of all messages between two plugins.
inline constexpr std::uint8_t wire_version = 2;

class handle {
 public:
  /// Addresses beyond the room for 24 of IPv4, or 6 of IPv6, are left out. They still become lanes.
  handle(std::uint64_t process_id, std::uint64_t listener, std::uint16_t port,
         const std::vector<local_address>& addresses)
      : process_id_(process_id), listener_(listener), port_(port) {
    for (const local_address& each : addresses) {
      if (used() + each.host.size() > addresses_.size()) break;
      std::ranges::copy(each.host, addresses_.begin() + used());
      ++(each.host.size() == 4 ? v4_count_ : v6_count_);
    }
    checksum_ = sum();
  }

  /// Throws unless `bytes` are what `write` made.
  static handle read(const void* bytes) {
    std::array<std::byte, handle_size> copy{};
    std::memcpy(copy.data(), bytes, copy.size());
    const auto found = std::bit_cast<handle>(copy);
    if (found.magic_ != magic) {
      throw fault(status::invalid_argument,
                  "connect: the handle is not this plugin's. Set NCCL_NET=usbrdma on every rank");
    }
    if (found.version_ != wire_version) {
      throw fault(status::invalid_argument, "connect: the handle has version " +
                                                std::to_string(found.version_) +
                                                ". Install the same plugin on every machine");
    }
    if (found.checksum_ != found.sum() || found.used() > found.addresses_.size()) {
      throw fault(status::invalid_argument, "connect: the handle is corrupt");
    }
    return found;
  }

  void write(void* bytes) const noexcept { std::memcpy(bytes, this, sizeof *this); }

  std::uint64_t process_id() const noexcept { return process_id_; }
  std::uint64_t listener() const noexcept { return listener_; }

  /// What to give `connect`, attempt by attempt: together all the addresses on a link of ours, then
  /// singly those that need a router. Most of those are the peer's cables to other machines.
  std::vector<std::string> ways_from(const std::vector<local_address>& own) const {
    std::string on_link;
    std::vector<std::string> ways;
    for (const ip_address& address : addresses()) {
      const auto reaches = [&](const local_address& each) { return is_on_link(each, address); };
      if (std::ranges::find(own, address, &local_address::host) != own.end()) continue;
      if (std::ranges::any_of(own, reaches)) {
        on_link.append(on_link.empty() ? "" : ",").append(with_port(address, port_));
      } else {
        ways.push_back(with_port(address, port_));
      }
    }
    if (!on_link.empty()) ways.insert(ways.begin(), on_link);
    if (ways.empty()) ways.push_back(with_port({127, 0, 0, 1}, port_));
    return ways;
  }

 private:
  static constexpr std::array<char, 7> magic{'u', 's', 'b', 'r', 'd', 'm', 'a'};

  std::size_t used() const noexcept { return (4U * v4_count_) + (16U * v6_count_); }

  std::vector<ip_address> addresses() const {
    std::vector<ip_address> found;
    const std::uint8_t* next = addresses_.data();
    for (int i = 0; i < v4_count_ + v6_count_; ++i) {
      next += found.emplace_back(next, next + (i < v4_count_ ? 4 : 16)).size();
    }
    return found;
  }

  /// FNV-1a of all that comes before the checksum.
  std::uint32_t sum() const noexcept {
    std::uint32_t hash = 2166136261;
    for (const std::byte each : std::as_bytes(std::span(this, 1)).first(handle_size - 4)) {
      hash = (hash ^ std::to_integer<std::uint32_t>(each)) * 16777619;
    }
    return hash;
  }

  std::array<char, 7> magic_ = magic;
  std::uint8_t version_ = wire_version;
  std::uint64_t process_id_;
  std::uint64_t listener_;
  std::uint16_t port_;
  std::uint8_t v4_count_ = 0;
  std::uint8_t v6_count_ = 0;
  std::array<std::uint8_t, 96> addresses_{};
  std::uint32_t checksum_ = 0;
};

static_assert(sizeof(handle) == handle_size && std::has_unique_object_representations_v<handle>);

}  // namespace nccl
