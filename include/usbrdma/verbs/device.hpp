#pragma once

// `verbs::device` and `verbs::window`: opens an RDMA port, and exposes memory through it.

#include <memory>
#include <string_view>
#include <vector>

#include <usbrdma/core/detail/compilation.hpp>
#include <usbrdma/io/context.hpp>
#include <usbrdma/verbs/detail/native.hpp>
#include <usbrdma/verbs/port.hpp>

namespace usbrdma::inline USBRDMA_ABI {
namespace detail {

/// The registration behind a `verbs::window`, which ends no later than its region.
class open_window final : public block_user {
 public:
  open_window(memory_block& block, std::unique_ptr<registration> keys, ibv_mr* native,
              shared_loop_lock lock)
      : block_(&block), keys_(std::move(keys)), native_(native), lock_(std::move(lock)) {
    block.add_user(*this, lock_);
  }

  ~open_window() { evict(); }

  std::uint32_t remote_key() const noexcept { return keys_->remote_key; }
  ibv_mr* native() const noexcept { return keys_ ? native_ : nullptr; }

  void evict() noexcept override {
    const loop_guard guard(lock_);
    if (linked()) block_->remove_user(*this);
    keys_.reset();
  }

 private:
  memory_block* block_;
  std::unique_ptr<registration> keys_;
  ibv_mr* native_;
  shared_loop_lock lock_;
};

class verbs_domain;

struct device_state {
  event_loop* loop;
  std::shared_ptr<verbs_domain> domain;
};

}  // namespace detail

namespace verbs {

/// Memory that the peers of a device's queue pairs may read or write, until this or the region is
/// destroyed. That does not stop an operation that is under way: destroying the queue pair does.
template <detail::element T>
class [[nodiscard]] window {
 public:
  /// The address, rkey and count that the peer needs.
  usbrdma::remote<T> remote() const noexcept { return remote_; }

  /// The registration, with its lkey and rkey. Null once the region is destroyed.
  ibv_mr* native_handle() const noexcept { return open_ ? open_->native() : nullptr; }

 private:
  friend detail::internal;

  window(std::unique_ptr<detail::open_window> open, usbrdma::remote<T> name)
      : open_(std::move(open)), remote_(name) {}

  std::unique_ptr<detail::open_window> open_;
  usbrdma::remote<T> remote_;
};

/// One port of an RDMA device. It closes when this and everything made from it are gone, and the
/// kernel cannot finish removing an unplugged device before then.
class device {
 public:
  /// Every port of every device, usable or not. Empty on a machine without RDMA.
  USBRDMA_DECL static std::vector<device_info> list();

  /// Opens the first usable port. Throws `errc::device_error`, with what is wrong with each.
  explicit device(context& ctx) : device(ctx, first_usable()) {}

  /// Throws `errc::device_error` if there is no such device or port. Its link may be down.
  USBRDMA_DECL device(context& ctx, std::string_view name, std::uint8_t port = 1);

  /// Asks the device afresh.
  USBRDMA_DECL device_info info() const;

  /// Lets peers reach `memory`, which is a region of this device's context or a part of one.
  /// `access::read_write` also allows atomics.
  ///
  /// Throws `errc::invalid_argument` for other memory, `errc::access_denied` for the right to write
  /// to what is const, and `errc::limit_exceeded` at the memlock limit.
  ///
  /// A window is one registration, and on USB4 an access gets slower with its offset into the
  /// registration. There, expose slices of about 1 MiB as they are needed.
  template <detail::readable_buffer R>
  auto expose(R&& memory, access rights) {
    using value = std::remove_const_t<detail::element_of<R>>;
    const auto elements = detail::span_of(memory);
    const detail::const_bytes range = std::as_bytes(elements);
    auto open = open_window(range, rights, detail::writable_buffer<R>);
    const remote<value> name(reinterpret_cast<std::uintptr_t>(range.data()), open->remote_key(),
                             elements.size());
    return detail::internal::make<window<value>>(std::move(open), name);
  }

  /// Likewise, but gives peers no rights. It is for the lkey, in requests of the program's own.
  template <detail::readable_buffer R>
  auto register_local(R&& memory) {
    return expose(memory, access{});
  }

  /// The libibverbs objects. Whatever the program makes with them, it must destroy before this.
  USBRDMA_DECL ibv_context* native_handle() const noexcept;
  USBRDMA_DECL ibv_pd* native_pd() const noexcept;

 private:
  friend detail::internal;

  device(context& ctx, const device_info& chosen) : device(ctx, chosen.name, chosen.port) {}

  USBRDMA_DECL static device_info first_usable();
  USBRDMA_DECL std::unique_ptr<detail::open_window> open_window(detail::const_bytes range,
                                                                access rights, bool writable);

  detail::device_state state_;
};

}  // namespace verbs
}  // namespace usbrdma::inline USBRDMA_ABI

#ifndef USBRDMA_SEPARATE_COMPILATION
#include <usbrdma/verbs/impl/device.ipp>
#endif
