#pragma once

// Submits a channel's operations to its engine, and explains their failures.

#include <string>

#include <usbrdma/channel/detail/connection.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

inline std::string describe_step(const request_params& step, const std::string& peer) {
  switch (step.what) {
    case request_params::kind::send: return concat("send to ", peer, " with tag ", step.key.tag);
    case request_params::kind::recv: return concat("recv from ", peer, " with tag ", step.key.tag);
    case request_params::kind::probe: return concat("probe of ", peer, " for tag ", step.key.tag);
    case request_params::kind::write: return concat("write to ", peer);
    case request_params::kind::read: return concat("read from ", peer);
    case request_params::kind::flush: return concat("flush to ", peer);
    case request_params::kind::revoke: return concat("revoke from ", peer);
    case request_params::kind::close: break;
  }
  return concat("close of the channel to ", peer);
}

inline std::string describe_mismatch(const request& recv) {
  const char* fate = recv.what == request_params::kind::recv ? ". It was dropped" : "";
  if (recv.outcome == errc::message_too_long) {
    return concat("the message has ", recv.found_size / recv.element_size,
                  " elements and the buffer only ", recv.buffer.size() / recv.element_size, fate,
                  ". Use probe to learn a length first");
  }
  if (!recv.type.accepts(recv.found_type)) {
    return concat("the message holds ", recv.found_type.name(), ", not ", recv.type.name(), fate);
  }
  return concat("the message's ", recv.found_size, " bytes are no whole number of ",
                recv.type.name(), fate);
}

[[gnu::cold]] inline error explain(const request& failed, connection& channel) {
  const std::string step = describe_step(failed, channel.peer_name());
  if (failed.outcome == errc::closed && channel.protocol().is_in_closed_space(failed))
    return {errc::closed, concat(step, ": this rank has closed the group")};
  switch (failed.outcome) {
    case errc::cancelled: return cancellation(step);
    case errc::type_mismatch:
    case errc::message_too_long:
      return {failed.outcome, concat(step, ": ", describe_mismatch(failed))};
    case errc::access_denied:
      return {failed.outcome, concat(step,
                                     ": no grant allows it. The memory must be exposed on this "
                                     "channel, with that right, and not revoked")};
    case errc::peer_lost:
      return {failed.outcome, concat(step, ": the peer is lost: ", channel.protocol().cause())};
    default: return {failed.outcome, concat(step, ": ", channel.protocol().cause())};
  }
}

// The engine cannot undo half a submission, so nothing may unwind through one.
void channel_awaiter::start() noexcept {
  if (what >= kind::revoke) channel_->loop().refresh_now();
  if (channel_->loop().memory()->has_dma_bufs() && !claim_for_cpu()) return finish();
  channel_->protocol().submit(*this);
}

bool channel_awaiter::claim_for_cpu() noexcept {
  try {
    const bool writes = what == kind::recv || what == kind::read;
    access_ = sync_for_cpu(*channel_->loop().memory(), buffer, writes);
  } catch (const error& refusal) {
    failure_ = std::make_unique<error>(refusal);
  }
  return !failure_;
}

void channel_awaiter::on_cancel() noexcept {
  channel_->loop().refresh_now();
  channel_->protocol().cancel(*this);
}

// The error's message is built now, because the channel may be gone when the coroutine resumes.
void channel_awaiter::on_complete() noexcept {
  if (outcome != success) failure_ = std::make_unique<error>(explain(*this, *channel_));
  access_.reset();
  finish();
}

void channel_awaiter::throw_failure() {
  if (failure_) throw error(*failure_);
  outcome = errc::cancelled;
  throw explain(*this, *channel_);
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
