#pragma once

// The bodies for verbs/device.hpp.

#include <usbrdma/verbs/detail/domain.hpp>

namespace usbrdma::inline USBRDMA_ABI::verbs {

std::vector<device_info> device::list() {
  std::vector<device_info> found;
  const auto settings = detail::verbs_settings::from_environment();
  for (detail::port_facts& port : detail::survey_ports(settings))
    found.push_back(std::move(port.info));
  return found;
}

device::device(context& ctx, std::string_view name, std::uint8_t port)
    : state_{&detail::loop_of(ctx),
             std::make_shared<detail::verbs_domain>(detail::loop_of(ctx), name, port,
                                                    detail::verbs_settings::from_environment())} {
  static_cast<void>(info());
}

device_info device::info() const { return state_.domain->describe().info; }

ibv_context* device::native_handle() const noexcept { return state_.domain->device().context(); }
ibv_pd* device::native_pd() const noexcept { return state_.domain->device().pd(); }

device_info device::first_usable() {
  std::string problems;
  for (const device_info& each : list()) {
    if (each.problem.empty()) return each;
    problems += detail::concat("; ", each.name, ": ", each.problem);
  }
  throw error(errc::device_error, "this machine has no usable RDMA device" + problems);
}

std::unique_ptr<detail::open_window> device::open_window(detail::const_bytes range, access rights,
                                                         bool writable) {
  detail::memory_block* block = range.empty() ? nullptr : state_.loop->memory()->find(range);
  if (block == nullptr) {
    throw error(errc::invalid_argument,
                "expose: the memory is empty, or not in a region. Use allocate or adopt.");
  }
  if (detail::allows(rights, access::write) && !(writable && block->writable())) {
    throw error(errc::access_denied, "expose: const memory cannot be opened to writing");
  }
  if (state_.domain->is_usb4() && range.size() > 4 * detail::usb4_largest_registration) {
    detail::announce("the USB4 driver is slow at the far end of a large window. ",
                     "Expose slices of about 1 MiB, or use a channel.");
  }
  const detail::loop_guard guard(state_.loop->lock());
  auto keys = state_.domain->expose(range, rights, writable && block->writable());
  ibv_mr* native = keys->native();
  return std::make_unique<detail::open_window>(*block, std::move(keys), native,
                                               state_.loop->lock());
}

}  // namespace usbrdma::inline USBRDMA_ABI::verbs
