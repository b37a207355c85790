#pragma once

// The bodies for io/context.hpp.

#include <limits>

#include <usbrdma/io/detail/loop/epoll_backend.hpp>
#include <usbrdma/io/detail/loop/plain_driver.hpp>
#include <usbrdma/io/detail/loop/readiness.hpp>
#include <usbrdma/io/detail/loop/shared_driver.hpp>
#include <usbrdma/io/detail/loop/uring_backend.hpp>
#include <usbrdma/io/detail/status_file.hpp>

namespace usbrdma::inline USBRDMA_ABI {
namespace detail {

inline io_backend backend_from_environment() {
  const std::optional<std::string_view> name = variable("USBRDMA_BACKEND");
  if (!name) return io_backend::automatic;
  if (*name == "io_uring") return io_backend::io_uring;
  if (*name == "epoll") return io_backend::epoll;
  throw error(errc::invalid_argument,
              concat("USBRDMA_BACKEND is ", quote(*name), ": use io_uring or epoll"));
}

/// Opens the backend that `choice` asks for, and sets `choice` to what it is.
inline std::unique_ptr<backend> open_backend(const context_options& options, io_backend& choice) {
  logger::instance().read_environment();
  if (options.ring_entries == 0 || options.spin.count() < 0) {
    throw error(errc::invalid_argument,
                "context_options: ring_entries must be positive, and spin must not be negative");
  }
  if (options.shared && choice == io_backend::io_uring) {
    throw error(errc::invalid_argument,
                "context_options: a shared context cannot use io_uring. Leave backend automatic");
  }
  if (options.shared) choice = io_backend::epoll;
  if (choice == io_backend::automatic) choice = backend_from_environment();
  if (choice != io_backend::epoll) {
    try {
      auto ring = std::make_unique<uring_backend>(options.ring_entries);
      choice = io_backend::io_uring;
      return ring;
    } catch (const error& refusal) {
      if (choice == io_backend::io_uring) throw;
      announce("using epoll, because io_uring is not available (", refusal.what(), ")");
    }
  }
  choice = io_backend::epoll;
  return std::make_unique<epoll_backend>();
}

inline spin_policy spin_policy_for(const context_options& options) {
  return {saturate(options.spin), options.adaptive_spin && options.spin == context_options().spin};
}

}  // namespace detail

context::context(const context_options& options)
    : backend_(options.backend),
      shared_(options.shared),
      state_(detail::open_backend(options, backend_), detail::spin_policy_for(options)) {
  if (options.node) place_.emplace(*options.node);
  const auto driver = options.shared ? std::make_shared<detail::shared_driver>(state_) : nullptr;
  // The context can do without this descriptor, so it is the last to be taken.
  state_.service<detail::status_file>();
  if (driver) {
    driver->start_standby(place_);
    state_.set_driver(driver);
  } else {
    state_.set_driver(std::make_shared<detail::plain_driver>(state_));
  }
}

context::~context() = default;

void context::require_outside(const char* function) const {
  if (!(shared_ ? state_.running() : state_.running_anywhere())) return;
  throw error(errc::invalid_argument,
              detail::concat("context::", function, " was called inside a task: use co_await"));
}

void context::run_to_end(task<> work) {
  require_outside("run");
  std::optional<detail::scoped_numa_affinity> affinity;
  if (place_) affinity.emplace(*place_);
  const detail::loop_guard guard(state_.lock());  // So that the task is never left to the standby.
  detail::root_task(state_, std::move(work)).join();
}

bool context::poll() {
  require_outside("poll");
  state_.driver().end_foreign_wait();
  const detail::loop_guard guard(state_.lock());
  return state_.driver().poll();
}

std::chrono::steady_clock::time_point context::prepare_wait() {
  require_outside("prepare_wait");
  return state_.driver().prepare_foreign_wait();
}

task<> context::readable(int descriptor) {
  return detail::await_readiness(descriptor, detail::direction::in);
}

task<> context::writable(int descriptor) {
  return detail::await_readiness(descriptor, detail::direction::out);
}

context::block context::allocate_block(std::size_t count, std::size_t element_size, bool writable,
                                       const std::optional<detail::numa_place>& place) {
  if (count > std::numeric_limits<std::size_t>::max() / element_size) {
    throw detail::system_failure(ENOMEM, detail::concat("cannot allocate ", count, " elements"));
  }
  detail::mapping pages = detail::mapping::anonymous(count * element_size);
  if (place) place->prefer_for(pages.pages());
  const detail::bytes memory = pages.pages().first(count * element_size);
  return std::make_unique<detail::memory_block>(state_.memory(), memory, writable,
                                                std::move(pages));
}

context::block context::adopt_block(detail::const_bytes memory, bool writable) {
  return std::make_unique<detail::memory_block>(
      state_.memory(), memory, writable, detail::mapping(), state_.memory()->dma_buf_at(memory));
}

context::block context::import_block(int descriptor, std::size_t element_size, bool writable) {
  auto buffer = std::make_shared<const detail::dma_buf>(descriptor, writable);
  const detail::bytes all = buffer->memory();
  return std::make_unique<detail::memory_block>(state_.memory(),
                                                all.first(all.size() / element_size * element_size),
                                                writable, detail::mapping(), std::move(buffer));
}

}  // namespace usbrdma::inline USBRDMA_ABI
