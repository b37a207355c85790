#pragma once

// The bodies for channel/channel.hpp.

#include <usbrdma/channel/detail/connection.hpp>
#include <usbrdma/channel/detail/explain.hpp>

namespace usbrdma::inline USBRDMA_ABI {

task<> channel::close() { return close_or_reset(state().shared_from_this()); }
task<> channel::wait_closed() { return await_end(state().shared_from_this()); }
const std::string& channel::peer_id() const noexcept { return state().peer_id(); }

void channel::reset() noexcept {
  const detail::loop_guard guard(state().loop().lock());
  state().reset();
}

bool channel::peer_has_left() const noexcept {
  const detail::loop_guard guard(state().loop().lock());
  return state().protocol().peer_has_left();
}

std::vector<lane_info> channel::lanes() const {
  const detail::loop_guard guard(state().loop().lock());
  return state().lanes().describe(state().protocol().sessions());
}

detail::memory_registry& channel::registry() const noexcept { return *state().loop().memory(); }

std::shared_ptr<detail::grant_state> channel::expose_bytes(detail::memory_block* block,
                                                           detail::const_bytes memory,
                                                           access rights, bool is_const) const {
  if (block == nullptr && !memory.empty()) {
    throw error(errc::invalid_argument,
                "expose: the memory is in no region of this context. Use context::allocate or "
                "context::adopt");
  }
  if (is_const && detail::allows(rights, access::write)) {
    throw error(errc::invalid_argument, "expose: const memory can only have access::read");
  }
  const detail::loop_guard guard(state().loop().lock());
  return detail::make_guarded<detail::grant_state>(state().loop().lock(), state(), block,
                                                   detail::unconst(memory), rights);
}

task<> channel::close_or_reset(std::shared_ptr<detail::connection> closing) {
  const result<> outcome = co_await attempt(plain(bare(*closing, kind::close)));
  closing->reset();
  outcome.value();
}

task<> channel::await_end(std::shared_ptr<detail::connection> watched) {
  while (!watched->has_ended()) co_await watched->changed().wait("wait_closed");
  const errc failure = watched->protocol().failure();
  if (failure == errc::closed) co_return;
  throw detail::explain_end(detail::concat("wait_closed on the channel to ", watched->peer_name()),
                            *watched, failure);
}

channel detail::in_space(const channel& original, std::uint32_t space) {
  return internal::make<channel>(internal::state(original), space);
}

channel detail::unowned_in_space(const channel& original, std::uint32_t space) {
  return internal::make<channel>(internal::state(original)->shared_from_this(), space);
}

void detail::close_space(const channel& any_owner, std::uint32_t space) {
  internal::state(any_owner)->protocol().close_space(space);
}

}  // namespace usbrdma::inline USBRDMA_ABI
