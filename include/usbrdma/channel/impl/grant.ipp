#pragma once

// The state behind a `grant`.

#include <usbrdma/channel/detail/connection.hpp>
#include <usbrdma/channel/detail/operations.hpp>
#include <usbrdma/core/result.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Ties a grant to its region and its channel. Any of the three may be destroyed first.
class grant_state final : block_user {
 public:
  grant_state(connection& channel, memory_block* block, bytes memory, access rights)
      : channel_(channel.weak_from_this()),
        block_(block),
        access_(sync_for_cpu(*channel.loop().memory(), memory, allows(rights, access::write))),
        id_(channel.protocol().expose(memory, rights)) {
    if (block != nullptr) block->add_user(*this, channel.loop().lock());
  }

  ~grant_state() { evict(); }

  std::uint64_t id() const noexcept { return id_; }

 private:
  friend task<> revoke(std::shared_ptr<grant_state> exposed);

  void evict() noexcept override {
    if (linked()) block_->remove_user(*this);
    if (const std::shared_ptr<connection> channel = std::exchange(channel_, {}).lock())
      channel->protocol().evict(id_);
    access_.reset();
  }

  std::weak_ptr<connection> channel_;
  memory_block* block_;
  cpu_access access_;
  std::uint64_t id_;
};

std::uint64_t id_of(const grant_state& exposed) noexcept { return exposed.id(); }

task<> revoke(std::shared_ptr<grant_state> exposed) {
  const std::shared_ptr<connection> channel = exposed ? exposed->channel_.lock() : nullptr;
  if (!channel) co_return;
  channel_request step{channel.get(), {}};
  step.params.what = request_params::kind::revoke;
  step.params.grant = exposed->id_;
  const result<> outcome = co_await attempt(operation<channel_awaiter>(step));
  // The revoke fails only if the task was cancelled beforehand. The grant must end even then.
  if (outcome) exposed->channel_.reset();
  exposed->evict();
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
