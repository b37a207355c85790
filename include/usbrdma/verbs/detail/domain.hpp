#pragma once

// An open port, and the rules by which the user's memory is registered with it.

#include <condition_variable>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include <usbrdma/io/detail/loop/offload.hpp>
#include <usbrdma/verbs/detail/registration.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Any thread may make, describe and destroy one. Memory is registered from the loop's thread.
/// The device closes when this and the last registration are gone.
class verbs_domain final : public memory_domain, immovable {
 public:
  verbs_domain(event_loop& loop, std::string_view name, std::uint8_t port,
               const verbs_settings& settings)
      : loop_(&loop),
        registry_(loop.memory()),
        device_(std::make_shared<protection_domain>(name)),
        port_(port),
        settings_(settings) {}

  ~verbs_domain() { registry_->forget(*this); }

  const protection_domain& device() const noexcept { return *device_; }
  const verbs_settings& settings() const noexcept { return settings_; }
  bool is_usb4() const noexcept { return detail::is_usb4(device_->attributes()); }

  port_facts describe() const {
    return describe_port(device_->context(), device_->attributes(), port_, settings_);
  }

  /// `describe`, but throws if the port cannot carry a queue pair.
  port_facts describe_usable() const { return describe_usable(settings_); }

  port_facts describe_usable(const verbs_settings& settings) const {
    port_facts facts = describe_port(device_->context(), device_->attributes(), port_, settings);
    if (facts.info.problem.empty()) return facts;
    throw error(errc::device_error, concat(device_->name(), ": ", facts.info.problem));
  }

  /// The keys of the region that holds `memory`. It may be pending. Null if there is no region, or
  /// if the device refused.
  const registration* registration_for(const_bytes memory, region_use use) {
    return registry_->registration_for(memory, *this, use);
  }

  bool is_in_dma_buf(const_bytes memory) const {
    return registry_->has_dma_bufs() && registry_->dma_buf_at(memory) != nullptr;
  }

  /// A registration of just `memory`, for one request. Null if that is in no region, or if the
  /// device refuses.
  std::unique_ptr<registration> register_part(const_bytes memory) {
    const memory_block* block = registry_->find(memory);
    return block != nullptr ? start_in(*block, memory, 0, SIZE_MAX) : nullptr;
  }

  /// A registration of its own through which a peer reaches `memory` with `rights`, if any. The
  /// rights to read and to write together include atomics.
  std::unique_ptr<verbs_registration> expose(const_bytes memory, access rights, bool writable) {
    registration_request request = exposure(memory, rights);
    if (rights == access::read_write && device_->attributes().atomic_cap != IBV_ATOMIC_NONE) {
      request.flags |= IBV_ACCESS_REMOTE_ATOMIC;
    }
    if (rights == access{} && writable) request.flags |= IBV_ACCESS_LOCAL_WRITE;
    return std::make_unique<verbs_registration>(request);
  }

  /// The same for a grant. Large memory is registered and deregistered off the loop, which must
  /// outlive the result. Null if the device refuses.
  std::shared_ptr<registration> start_exposing(const_bytes memory, access rights) noexcept {
    std::unique_ptr<registration> made =
        start(exposure(memory, rights), largest_registration_on_loop);
    if (!made || memory.size() <= largest_registration_on_loop) return made;
    return {made.release(), [loop = loop_](registration* last) {
              offloaded_call<>::start(*loop, [last]() noexcept { delete last; });
            }};
  }

  /// Counts a queue pair that is about to be destroyed, until `end_closing`.
  void begin_closing() noexcept {
    const std::lock_guard lock(mutex_);
    ++closing_;
  }

  void end_closing() noexcept {
    const std::lock_guard lock(mutex_);
    if (--closing_ == 0) closed_.notify_all();
  }

  /// Waits up to a second for the queue pairs that are being destroyed. The USB4 driver puts a new
  /// queue pair on the rail that has the fewest, and counts those too. So a lane that reconnects
  /// gets its previous rail only after this wait.
  void await_closing() {
    std::unique_lock lock(mutex_);
    closed_.wait_for(lock, std::chrono::seconds(1), [this] { return closing_ == 0; });
  }

 private:
  /// A quarter of the 1,024 registrations that the driver reports. One fork of the driver enforces
  /// that limit across the whole host.
  static constexpr long usb4_most_registrations = 256;

  registration_request exposure(const_bytes memory, access rights) const {
    unsigned flags = 0;
    if (allows(rights, access::read)) flags |= IBV_ACCESS_REMOTE_READ;
    if (allows(rights, access::write)) flags |= IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE;
    return {device_, memory, flags, registry_->dma_buf_at(memory)};
  }

  /// Null if the device refuses. Memory larger than `largest_on_loop` gives a pending result.
  std::unique_ptr<registration> start(const registration_request& request,
                                      std::size_t largest_on_loop) noexcept {
    try {
      if (request.memory.size() <= largest_on_loop)
        return std::make_unique<verbs_registration>(request);
      return std::make_unique<verbs_registration>(*loop_, request);
    } catch (const std::system_error& refusal) {
      announce_staging(refusal);
      return nullptr;
    }
  }

  /// `start` for memory in `block`, with the local access that the block allows.
  std::unique_ptr<registration> start_in(const memory_block& block, const_bytes memory,
                                         unsigned flags, std::size_t largest_on_loop) noexcept {
    if (block.writable()) flags |= local_write_access;
    auto made = start({device_, memory, flags, block.imported()}, largest_on_loop);
    if (made) made->writable = block.writable();
    return made;
  }

  std::unique_ptr<registration> register_block(const memory_block& block,
                                               region_use use) noexcept override {
    // Every registration of the user's memory holds one reference to the device.
    const bool suits_usb4 = block.memory().size() <= usb4_largest_registration &&
                            device_.use_count() <= usb4_most_registrations;
    if (is_usb4() && !suits_usb4) return nullptr;
    const unsigned flags = use == region_use::peer_writes ? IBV_ACCESS_REMOTE_WRITE : 0;
    return start_in(block, block.memory(), flags, largest_registration_on_loop);
  }

  event_loop* loop_;
  std::shared_ptr<memory_registry> registry_;
  std::shared_ptr<const protection_domain> device_;
  std::uint8_t port_;
  verbs_settings settings_;

  std::mutex mutex_;
  std::condition_variable closed_;
  std::size_t closing_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
