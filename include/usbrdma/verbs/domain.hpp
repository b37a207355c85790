#pragma once

// An open device with its protection domain, and the memory that is registered there.

#include <memory>
#include <string>
#include <utility>

#include <usbrdma/memory/block.hpp>
#include <usbrdma/verbs/port.hpp>

namespace usbrdma::detail {

class verbs_domain;

class verbs_registration final : public registration {
 public:
  /// `domain` is null where the domain itself ends the registration before it goes.
  verbs_registration(verbs_handle<ibv_mr> memory, std::shared_ptr<verbs_domain> domain) noexcept
      : domain_(std::move(domain)), memory_(std::move(memory)) {
    local_key = memory_->lkey;
    remote_key = memory_->rkey;
  }

  const verbs_domain* domain() const noexcept { return domain_.get(); }

 private:
  std::shared_ptr<verbs_domain> domain_;
  verbs_handle<ibv_mr> memory_;
};

/// The device closes with the last pointer to this, on whichever thread drops it.
class verbs_domain final : public memory_domain,
                           public std::enable_shared_from_this<verbs_domain>,
                           immovable {
 public:
  /// Whether a peer that is told a region's key may WRITE to it.
  enum class regions : std::uint8_t { local, writable_by_peers };

  verbs_domain(std::shared_ptr<memory_registry> registry, std::string_view name, std::uint8_t port,
               regions reach)
      : registry_(std::move(registry)),
        name_(name),
        port_(port),
        reach_(reach),
        context_(open_device(name)),
        attributes_(query_device(context_.get())),
        pd_(own_result(ibv_alloc_pd(context_.get()), name, "ibv_alloc_pd")) {}

  ~verbs_domain() { registry_->forget(*this); }

  const std::string& name() const noexcept { return name_; }
  ibv_context* context() const noexcept { return context_.get(); }
  ibv_pd* pd() const noexcept { return pd_.get(); }

  port_facts describe() const { return describe_port(context(), attributes_, port_); }

  /// `describe`, but throws if the port cannot carry a queue pair.
  port_facts describe_usable() const {
    port_facts facts = describe();
    if (facts.info.problem.empty()) return facts;
    throw error(errc::device_error, concat(name_, ": ", facts.info.problem));
  }

  /// The keys of the region that holds `memory`, or null if there is none or the device refused.
  const registration* registration_for(const_bytes memory) {
    return registry_->registration_for(memory, *this);
  }

  /// Registers `memory`, which lies in `block` if that is given. A dma-buf goes by its descriptor
  /// where the device can take one, and otherwise by its mapping.
  verbs_handle<ibv_mr> pin(const_bytes memory, unsigned flags,
                           const memory_block* block = nullptr) {
    const auto address = reinterpret_cast<std::uintptr_t>(memory.data());
    ibv_mr* made = nullptr;
    const dma_buf* buffer = block != nullptr ? block->imported() : nullptr;
    if (buffer != nullptr) {
      made = ibv_reg_dmabuf_mr(pd(), buffer->offset_of(memory), memory.size(), address,
                               buffer->descriptor(), static_cast<int>(flags));
    }
    if (made == nullptr) {
      made = ibv_reg_mr_iova2(pd(), unconst(memory).data(), memory.size(), address, flags);
    }
    if (made != nullptr) return verbs_handle<ibv_mr>(made);
    const int number = errno;
    if (buffer != nullptr && number == EFAULT) {
      throw error(errc::not_supported,
                  concat(name_, ": cannot register a dma-buf, by its descriptor or its mapping"));
    }
    throw verbs_failure(name_, concat("cannot register ", size_text(memory.size())), number);
  }

  /// A registration of its own through which a peer reaches `memory` with `rights`.
  std::unique_ptr<verbs_registration> expose(const_bytes memory, access rights) {
    unsigned flags = 0;
    if (allows(rights, access::read)) flags |= IBV_ACCESS_REMOTE_READ;
    if (allows(rights, access::write)) flags |= IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE;
    return std::make_unique<verbs_registration>(pin(memory, flags, registry_->find(memory)),
                                                shared_from_this());
  }

 private:
  std::unique_ptr<registration> enroll(const memory_block& block) noexcept override {
    unsigned flags = block.writable() ? IBV_ACCESS_LOCAL_WRITE : 0;
    if (block.writable() && reach_ == regions::writable_by_peers) flags |= IBV_ACCESS_REMOTE_WRITE;
    try {
      auto made = std::make_unique<verbs_registration>(pin(block.memory(), flags, &block), nullptr);
      made->writable = block.writable();
      return made;
    } catch (const error& refusal) {
      announce("copying through a small pool, because of ", refusal.what());
      return nullptr;
    }
  }

  std::shared_ptr<memory_registry> registry_;
  std::string name_;
  std::uint8_t port_;
  regions reach_;
  verbs_handle<ibv_context> context_;
  ibv_device_attr attributes_;
  verbs_handle<ibv_pd> pd_;
};

/// Pages of the library's own, registered with a domain that must outlive them.
class pinned_buffer {
 public:
  pinned_buffer(verbs_domain& domain, std::size_t size, unsigned flags = IBV_ACCESS_LOCAL_WRITE)
      : pages_(std::make_shared<mapping>(mapping::anonymous(size))),
        memory_(pages_->pages().first(size)),
        registered_(domain.pin(memory_, flags)) {}

  bytes memory() const noexcept { return memory_; }
  std::uint32_t local_key() const noexcept { return registered_->lkey; }
  std::uint32_t remote_key() const noexcept { return registered_->rkey; }

  /// Keeps the memory mapped, though not registered, for as long as the result lives.
  std::shared_ptr<const mapping> keep_mapped() const noexcept { return pages_; }

 private:
  std::shared_ptr<mapping> pages_;
  bytes memory_;
  verbs_handle<ibv_mr> registered_;
};

/// `memory` as a work request names it. It is shorter than the device's largest message.
inline ibv_sge piece_of(const_bytes memory, std::uint32_t key) noexcept {
  return {reinterpret_cast<std::uintptr_t>(memory.data()),
          static_cast<std::uint32_t>(memory.size()), key};
}

}  // namespace usbrdma::detail
