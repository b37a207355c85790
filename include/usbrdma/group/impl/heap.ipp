#pragma once

// The bodies for group/heap.hpp.

#include <usbrdma/group/detail/heap/state.hpp>

namespace usbrdma::inline USBRDMA_ABI {

int heap::rank() const noexcept { return state_.ranks().rank(); }
int heap::size() const noexcept { return state_.ranks().size(); }
task<> heap::quiet() { return state_.quiet(); }
task<> heap::barrier() { return state_.barrier(); }
detail::signal& heap::changed() const noexcept { return state_.changed(); }
task<> heap::free_array(detail::heap_place place) { return state_.free(place); }

detail::heap_place heap::locate(std::uint64_t array, detail::const_bytes local) const {
  const detail::loop_guard guard(detail::communicator_of(state_.ranks()).loop().lock());
  return state_.memory().locate(array, local);
}

task<detail::heap_array> heap::allocate_bytes(std::size_t count, std::size_t element_size,
                                              detail::type_code type) {
  return state_.allocate(count, element_size, type);
}

task<> heap::put_bytes(int rank, const detail::heap_request& request, detail::const_bytes data) {
  return state_.put(rank, request, data);
}

task<> heap::get_bytes(int rank, detail::bytes data, detail::heap_place from) {
  return state_.get(rank, data, from);
}

task<std::uint64_t> heap::call(int rank, const detail::heap_request& request) {
  return state_.call(rank, request);
}

task<> detail::open_heap(group& ranks, const std::function<task<>(heap&)>& body) {
  group own = co_await ranks.split(0);
  heap_state state(context_of(ranks), std::move(own));
  heap handle = internal::make<heap>(state);
  co_await state.run(call_and_await<const std::function<task<>(heap&)>&>(body, handle));
}

}  // namespace usbrdma::inline USBRDMA_ABI
