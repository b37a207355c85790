#pragma once

// The bodies for verbs/queue_pair.hpp.

#include <usbrdma/verbs/detail/work_queues.hpp>

namespace usbrdma::inline USBRDMA_ABI {

void detail::pending_work::start() { request_.queues->submit(*this); }
void detail::pending_work::on_cancel() noexcept { request_.queues->cancel(*this); }

namespace verbs {

queue_pair::queue_pair(device& owner, std::uint32_t depth) {
  const detail::device_state& opened = detail::internal::state(owner);
  detail::port_facts facts = opened.domain->describe_usable();
  if (depth == 0 || depth > facts.max_queue_depth) {
    throw error(errc::invalid_argument,
                detail::concat(facts.info.name, ": a queue pair's depth is 1 to ",
                               facts.max_queue_depth, ", not ", depth));
  }
  auto connection =
      std::make_shared<detail::verbs_connection>(opened.domain, std::move(facts), depth, depth);
  state_ = std::make_shared<detail::work_queues>(*opened.loop, std::move(connection), depth);
}

queue_pair::~queue_pair() {
  if (state_) state_->close();
}

endpoint queue_pair::local() const { return queues()->local(); }

task<> queue_pair::connect(const endpoint& peer) {
  return detail::work_queues::connect(queues(), peer);
}

}  // namespace verbs
}  // namespace usbrdma::inline USBRDMA_ABI
