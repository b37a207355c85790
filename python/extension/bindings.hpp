// What the parts of the module share.
#pragma once

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "operation.hpp"

namespace extension {

/// A channel of its own, or one of a group's.
struct channel_ref {
  explicit channel_ref(ur::channel own) : storage(std::move(own)), target(&*storage) {}
  explicit channel_ref(ur::channel* borrowed) : target(borrowed) {}

  std::optional<ur::channel> storage;
  ur::channel* target;
};

/// The length in bytes, the tag and the source.
using message = std::tuple<std::size_t, std::uint64_t, int>;

template <class Awaitable>
ur::task<message> as_message(Awaitable receive, std::size_t element_size) {
  const ur::message_info found = co_await std::move(receive);
  co_return message{found.size * element_size, found.label.value, found.source};
}

template <class Awaitable>
ur::task<> as_task(Awaitable work) {
  co_await std::move(work);
}

inline std::optional<std::chrono::milliseconds> as_time(std::optional<std::int64_t> milliseconds) {
  if (!milliseconds) return std::nullopt;
  return std::chrono::milliseconds(*milliseconds);
}

void bind_channel(nb::module_& module);
void bind_group(nb::module_& module);
void bind_models(nb::module_& module);

}  // namespace extension
