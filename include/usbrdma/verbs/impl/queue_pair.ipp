#pragma once

// The bodies for verbs/queue_pair.hpp.

#include <usbrdma/verbs/detail/work_queues.hpp>

namespace usbrdma::inline USBRDMA_ABI {

void detail::pending_work::start() { params_.queues->submit(*this); }
void detail::pending_work::on_cancel() noexcept { params_.queues->cancel(*this); }

namespace verbs {

queue_pair::queue_pair(device& owner, const queue_pair_options& options) {
  const detail::device_state& opened = detail::internal::state(owner);
  detail::verbs_settings settings = opened.domain->settings();
  if (options.gid_index) settings.gid_index.reset();  // An option wins over its variable.
  auto connection = std::make_shared<detail::verbs_connection>(
      opened.domain, opened.domain->describe_usable(settings), options);
  const detail::loop_guard guard(opened.loop->lock());
  state_ = detail::make_guarded<detail::work_queues>(opened.loop->lock(), *opened.loop,
                                                     std::move(connection));
}

queue_pair::~queue_pair() {
  if (!state_) return;
  const detail::loop_guard guard(state_->loop().lock());
  state_->close();
}

queue_pair_options queue_pair::options() const { return queues()->options(); }
endpoint queue_pair::local() const { return queues()->local(); }

task<> queue_pair::connect(const endpoint& peer) {
  return detail::work_queues::connect(queues(), peer);
}

ibv_qp* queue_pair::native_handle() const noexcept {
  const detail::loop_guard guard(queues()->loop().lock());
  return state_->native_pair();
}

ibv_cq* queue_pair::native_cq() const noexcept {
  const detail::loop_guard guard(queues()->loop().lock());
  const ibv_qp* pair = state_->native_pair();
  return pair != nullptr ? pair->send_cq : nullptr;
}

}  // namespace verbs
}  // namespace usbrdma::inline USBRDMA_ABI
