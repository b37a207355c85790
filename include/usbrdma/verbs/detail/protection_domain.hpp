#pragma once

// An open device with its protection domain, and the call that registers memory there.

#include <memory>
#include <string>

#include <usbrdma/memory/dma_buf.hpp>
#include <usbrdma/verbs/detail/port_facts.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Any thread may use it. The device closes when it is destroyed.
class protection_domain : immovable {
 public:
  explicit protection_domain(std::string_view name)
      : name_(name),
        context_(open_device(name)),
        attributes_(query_device(context_.get())),
        pd_(own_result(ibv_alloc_pd(context_.get()), name, "ibv_alloc_pd")) {}

  const std::string& name() const noexcept { return name_; }
  ibv_context* context() const noexcept { return context_.get(); }
  const ibv_device_attr& attributes() const noexcept { return attributes_; }
  ibv_pd* pd() const noexcept { return pd_.get(); }

  /// Registers `memory`, which lies in `buffer` if that is given. A dma-buf goes by its descriptor
  /// where the device can take one, and otherwise by its mapping. The result must not outlive this.
  verbs_handle<ibv_mr> pin(const_bytes memory, unsigned flags,
                           const dma_buf* buffer = nullptr) const {
    const auto address = reinterpret_cast<std::uintptr_t>(memory.data());
    ibv_mr* made = nullptr;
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

 private:
  std::string name_;
  device_context context_;
  ibv_device_attr attributes_;
  verbs_handle<ibv_pd> pd_;
};

/// The access flags for memory that is read only after a completion. Relaxed ordering lets a card's
/// PCIe writes pass each other, which would mislead a program that polls the memory itself.
inline constexpr unsigned local_write_access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING;

/// Pages of the library's own, registered with a domain that must outlive them.
class pinned_buffer {
 public:
  /// Each `segment` bytes get a registration of their own, and no request may span two.
  pinned_buffer(const protection_domain& domain, std::size_t size,
                unsigned flags = local_write_access, std::size_t segment = SIZE_MAX)
      : pages_(std::make_shared<mapping>(mapping::anonymous(size))),
        memory_(pages_->pages().first(size)),
        segment_(std::min(segment, size)) {
    for (std::size_t at = 0; at < size; at += segment_) {
      segments_.push_back(domain.pin(memory_.subspan(at, std::min(segment_, size - at)), flags));
    }
  }

  bytes memory() const noexcept { return memory_; }

  /// The keys of the segment that holds `offset`.
  std::uint32_t local_key(std::size_t offset = 0) const noexcept {
    return segments_[offset / segment_]->lkey;
  }
  std::uint32_t remote_key(std::size_t offset = 0) const noexcept {
    return segments_[offset / segment_]->rkey;
  }

  /// Keeps the memory mapped, though not registered, for as long as the result lives.
  std::shared_ptr<const mapping> keep_mapped() const noexcept { return pages_; }

 private:
  std::shared_ptr<mapping> pages_;
  bytes memory_;
  std::size_t segment_;
  std::vector<verbs_handle<ibv_mr>> segments_;
};

/// The scatter-gather entry for `memory`, which must not exceed the device's largest message.
inline ibv_sge sge_of(const_bytes memory, std::uint32_t key) noexcept {
  return {reinterpret_cast<std::uintptr_t>(memory.data()),
          static_cast<std::uint32_t>(memory.size()), key};
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
