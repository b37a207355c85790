#pragma once

// The symmetric heap: arrays that the ranks of a group read and write on each other.

#include <atomic>
#include <concepts>
#include <cstdint>
#include <type_traits>

#include <usbrdma/core/detail/functional.hpp>
#include <usbrdma/core/detail/signal.hpp>
#include <usbrdma/core/scope.hpp>
#include <usbrdma/group/detail/heap/memory.hpp>
#include <usbrdma/group/group.hpp>
#include <usbrdma/group/symmetric.hpp>

// GCC 12 warns about every coroutine frame in a header that holds a user's lambda.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wsubobject-linkage"
#endif

namespace usbrdma::inline USBRDMA_ABI {

/// What `heap::put_signal` does to its signal.
enum class signal_op : std::uint8_t { set, add };

/// What `heap::wait_until` waits for.
enum class compare : std::uint8_t { equal, not_equal, less, less_equal, greater, greater_equal };

namespace detail {

class heap_state;

template <class T>
concept heap_word = std::integral<T> && (sizeof(T) == 4 || sizeof(T) == 8);

template <class T>
bool holds(T left, compare how, T right) {
  switch (how) {
    case compare::equal: return left == right;
    case compare::not_equal: return left != right;
    case compare::less: return left < right;
    case compare::less_equal: return left <= right;
    case compare::greater: return left > right;
    case compare::greater_equal: return left >= right;
  }
  panic("not a value of usbrdma::compare");
}

}  // namespace detail

/// Arrays that all ranks of a group allocate together, and that each can read and write on any
/// rank, itself included. It comes from `with_heap`.
///
/// Operations that one task awaits in turn take effect on their target in that order. Each takes
/// effect exactly once, even across the loss of a lane; one that is cancelled, at most once, though
/// a put may then be partial. The target's loop must be running, but none of its code takes part.
///
/// A call with an array that was freed, or with lengths that do not fit, throws
/// `errc::invalid_argument` or `errc::out_of_range`.
class heap : detail::immovable {
 public:
  USBRDMA_DECL int rank() const noexcept;
  USBRDMA_DECL int size() const noexcept;

  /// Collective: makes an array of `count` elements, whose bytes are zero, on every rank.
  ///
  /// If the ranks differ in type or count, all throw `errc::collective_mismatch`. If one has no
  /// memory, all throw. The heap stays usable.
  template <detail::element T>
    requires(!std::is_const_v<T>)
  task<symmetric<T>> allocate(std::size_t count) {
    const detail::heap_array made = co_await allocate_bytes(count, sizeof(T), detail::code_of<T>);
    co_return symmetric<T>(made.number, {reinterpret_cast<T*>(made.local.data()), count});
  }

  /// Collective: a `barrier`, after which the whole array that `array` lies in is gone.
  template <class T>
  task<> free(symmetric<T> array) {
    return free_array(place_of(array));
  }

  /// Copies `from` to the start of `to` on `rank`. Completes when `from` may be reused, which can
  /// be before the data is there: see `quiet`.
  template <class T, detail::readable_buffer R>
    requires detail::buffer_of<R, T>
  task<> put(symmetric<T> to, R&& from, int rank) {
    detail::heap_request request;
    request.data = place_of(to.slice(0, std::ranges::size(from)));
    return put_bytes(rank, request, std::as_bytes(detail::span_of(from)));
  }

  /// A `put` that then sets `signal` on `rank` to `value`, or adds that. Whoever sees the signal
  /// sees all the data.
  template <class T, detail::readable_buffer R, detail::heap_word Word>
    requires detail::buffer_of<R, T>
  task<> put_signal(symmetric<T> to, R&& from, symmetric<Word> signal,
                    std::type_identity_t<Word> value, signal_op how, int rank) {
    using enum detail::heap_atomic;
    detail::heap_request request = atomic_on(signal, how == signal_op::add ? add : swap, value);
    request.data = place_of(to.slice(0, std::ranges::size(from)));
    return put_bytes(rank, request, std::as_bytes(detail::span_of(from)));
  }

  /// Fills `to` from the start of `from` on `rank`.
  template <detail::writable_buffer R, class T>
    requires detail::buffer_of<R, T>
  task<> get(R&& to, symmetric<T> from, int rank) {
    return get_bytes(rank, std::as_writable_bytes(detail::span_of(to)),
                     place_of(from.slice(0, std::ranges::size(to))));
  }

  /// Adds `value` to the one element `word` on `rank`, wrapping round, and yields what it held.
  template <detail::heap_word Word>
  task<Word> fetch_add(symmetric<Word> word, std::type_identity_t<Word> value, int rank) {
    return fetch<Word>(call(rank, atomic_on(word, detail::heap_atomic::add, value)));
  }

  /// Stores `desired` in `word` on `rank` if that holds `expected`, and yields what it held.
  template <detail::heap_word Word>
  task<Word> compare_swap(symmetric<Word> word, std::type_identity_t<Word> expected,
                          std::type_identity_t<Word> desired, int rank) {
    detail::heap_request request = atomic_on(word, detail::heap_atomic::compare_swap, desired);
    request.expected = static_cast<std::uint64_t>(expected);
    return fetch<Word>(call(rank, request));
  }

  /// Sleeps until this rank's `word` compares with `value` as asked, and yields what it then holds.
  /// Puts, signals and atomics from any rank wake it. A plain store does not.
  template <detail::heap_word Word>
  task<Word> wait_until(symmetric<Word> word, compare how, std::type_identity_t<Word> value) {
    for (;;) {
      static_cast<void>(place_of_word(word));
      const Word now = std::atomic_ref(word[0]).load();
      if (detail::holds(now, how, value)) co_return now;
      co_await changed().wait("wait_until");
    }
  }

  /// Waits until every put that has completed on this rank is in place on its target.
  USBRDMA_DECL task<> quiet();

  /// Collective: waits until every rank has come this far, and all their puts are in place.
  USBRDMA_DECL task<> barrier();

 private:
  friend detail::internal;

  explicit heap(detail::heap_state& state) : state_(state) {}

  USBRDMA_DECL detail::heap_place locate(std::uint64_t array, detail::const_bytes local) const;
  USBRDMA_DECL detail::signal& changed() const noexcept;
  USBRDMA_DECL task<detail::heap_array> allocate_bytes(std::size_t count, std::size_t element_size,
                                                       detail::type_code type);
  USBRDMA_DECL task<> free_array(detail::heap_place place);
  USBRDMA_DECL task<> put_bytes(int rank, const detail::heap_request& request,
                                detail::const_bytes data);
  USBRDMA_DECL task<> get_bytes(int rank, detail::bytes data, detail::heap_place from);
  USBRDMA_DECL task<std::uint64_t> call(int rank, const detail::heap_request& request);

  template <class T>
  detail::heap_place place_of(symmetric<T> part) const {
    return locate(part.array_, std::as_bytes(part.local_));
  }

  template <class Word>
  detail::heap_place place_of_word(symmetric<Word> word) const {
    if (word.size() == 1) return place_of(word);
    throw error(errc::invalid_argument, detail::concat("an atomic or a signal is one element, not ",
                                                       word.size(), ": pick one with at()"));
  }

  template <class Word>
  detail::heap_request atomic_on(symmetric<Word> word, detail::heap_atomic atomic,
                                 Word operand) const {
    detail::heap_request request;
    request.word = place_of_word(word);
    request.word_size = sizeof(Word);
    request.atomic = atomic;
    request.operand = static_cast<std::uint64_t>(operand);
    return request;
  }

  template <class Word>
  static task<Word> fetch(task<std::uint64_t> call) {
    const std::uint64_t before = co_await std::move(call);
    co_return static_cast<Word>(before);
  }

  detail::heap_state& state_;
};

namespace detail {

USBRDMA_DECL task<> open_heap(group& ranks, const std::function<task<>(heap&)>& body);

template <class Body>
task<> run_heap(group& ranks, Body body) {
  // A `std::function` must be copyable, and `body` need not be.
  const std::function<task<>(heap&)> call = std::ref(body);
  co_await open_heap(ranks, call);
}

}  // namespace detail

/// Collective: opens a symmetric heap over `ranks`, and awaits `body(heap)`, which is a `task<>`.
/// This rank serves the others meanwhile, and afterwards until their bodies have ended too.
///
/// When a rank is lost, or its body throws or is stopped, every other body is stopped and
/// `errc::peer_lost` is thrown, naming that rank.
template <std::invocable<heap&> Body>
  requires std::same_as<std::invoke_result_t<std::decay_t<Body>&, heap&>, task<>>
task<> with_heap(group& ranks, Body&& body) {
  detail::reject_unsafe_temporary<Body>();
  return detail::run_heap<std::decay_t<Body>>(ranks, std::forward<Body>(body));
}

}  // namespace usbrdma::inline USBRDMA_ABI

#pragma GCC diagnostic pop

#ifndef USBRDMA_SEPARATE_COMPILATION
#include <usbrdma/group/impl/heap.ipp>
#endif
