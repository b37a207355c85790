#pragma once

// Submits a channel's operations to its engine.

#include <usbrdma/channel/detail/connection.hpp>
#include <usbrdma/channel/detail/explain.hpp>
#include <usbrdma/channel/detail/extent_table.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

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

void channel_awaiter::refuse(const error& cause) noexcept {
  const std::string step = describe_step(*this, channel_->peer_name());
  failure_ = std::make_unique<error>(cause.code(), concat(step, ": ", cause.what()));
  finish();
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

void list_awaiter::start() noexcept {
  try {
    table_ = &extent_table::acquire(channel().loop(), *this, entries_);
  } catch (const error& fault) {
    return refuse(fault);
  }
  extents = table_->extents();
  if (extents.empty()) buffer = {};
  channel().protocol().submit(*this);
}

void list_awaiter::on_complete() noexcept {
  channel_awaiter::on_complete();
  std::exchange(table_, nullptr)->release();
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
