#pragma once

// `with_scope`: spawns any number of concurrent tasks, and joins them.

#include <concepts>
#include <optional>
#include <type_traits>

#include <usbrdma/core/detail/nursery.hpp>

// GCC 12 warns about every coroutine frame, defined in a header, that holds a user's lambda.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wsubobject-linkage"
#endif

namespace usbrdma::inline USBRDMA_ABI {

class scope;

namespace detail {

/// Keeps a callable alive until the coroutine that it returns has ended, because that coroutine
/// refers to the callable's captures.
template <class Callable, class... Arguments>
task<await_result<std::invoke_result_t<Callable&, Arguments&...>>> call_and_await(
    Callable callable, Arguments&... arguments) {
  co_return co_await callable(arguments...);
}

template <class Body>
using body_result = await_result<std::invoke_result_t<std::decay_t<Body>&, scope&>>;

template <class Body>
task<body_result<Body>> run_scope(Body body);

}  // namespace detail

/// A set of concurrent children, all of which end before `with_scope` does.
///
/// The children outlive the body's own variables: declare what they share outside the body.
class scope : detail::immovable {
 public:
  /// Starts a task or an operation, and returns when it first suspends. Its result is dropped.
  template <detail::awaitable A>
  void spawn(A child) {
    const detail::loop_guard guard(all_.loop().lock());
    const detail::scheduler::running_here inside(all_.loop());
    all_.start(std::move(child), nullptr, children_);
  }

  /// Starts what `callable` returns, and keeps `callable` alive until that ends.
  template <std::invocable Callable>
    requires detail::awaitable<std::invoke_result_t<Callable&>>
  void spawn(Callable callable) {
    spawn(detail::call_and_await(std::move(callable)));
  }

  /// Stops the children, present and future, but not the body. Their cancellation is no failure.
  void request_stop() noexcept {
    const detail::loop_guard guard(all_.loop().lock());
    children_.cancel();
  }

 private:
  template <class Body>
  friend task<detail::body_result<Body>> detail::run_scope(Body body);

  explicit scope(detail::environment outer) : all_(outer), children_(&all_.stop()) {}

  detail::nursery all_;
  detail::cancel_source children_;
};

template <class Body>
task<detail::body_result<Body>> detail::run_scope(Body body) {
  const environment* env = co_await this_environment{};
  std::optional<value_of<task<body_result<Body>>>> result;
  scope children(*env);
  children.all_.start(call_and_await<Body&>(body, children), &result);
  co_await children.all_.join();
  if (!result || env->stop->cancelled()) children.all_.rethrow_cancellation();
  if constexpr (!std::is_void_v<body_result<Body>>) co_return std::move(*result);
}

/// Awaits `body(scope)`, then every child that was spawned, and yields the body's result.
///
/// When the body or a child fails, the rest are stopped and awaited, and that failure is rethrown.
template <std::invocable<scope&> Body>
task<detail::body_result<Body>> with_scope(Body&& body) {
  detail::reject_unsafe_temporary<Body>();
  if constexpr (std::copy_constructible<std::decay_t<Body>>) {
    return detail::run_scope<std::decay_t<Body>>(std::forward<Body>(body));
  } else {
    return detail::run_scope([&body](scope& children) { return body(children); });
  }
}

}  // namespace usbrdma::inline USBRDMA_ABI

#pragma GCC diagnostic pop
