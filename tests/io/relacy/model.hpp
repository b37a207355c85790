#pragma once

// Puts Relacy's primitives under the shipped headers, which are included unchanged and
// first, because Relacy redefines `new`, `delete` and the memory orders.

#include <array>
#include <cstdint>
#include <cstdio>
#include <sstream>
#include <string>

#include <usbrdma/core/mpmc_queue.hpp>
#include <usbrdma/io/detail/loop/handover.hpp>
#include <usbrdma/io/detail/wait_queue.hpp>

#include <relacy/relacy.hpp>

#undef new
#undef delete
#undef memory_order_relaxed
#undef memory_order_consume
#undef memory_order_acquire
#undef memory_order_release
#undef memory_order_acq_rel
#undef memory_order_seq_cst

namespace model {

/// A defect planted beneath the code under test, to show that the checks would find it.
enum class flaw : std::uint8_t {
  none,
  relaxed_stores,   ///< Finishing a slot releases nothing.
  relaxed_loads,    ///< Reading a mark acquires nothing.
  relaxed_updates,  ///< Passing on how far the marks were followed releases nothing.
  split_updates,    ///< A compare-and-swap is a load, then a store.
  no_total_order,   ///< Sequential consistency is only acquire and release.
  busy_is_empty,    ///< The common algorithm: an unfinished slot is reported as an empty queue.
  no_interrupt,     ///< A thread that sleeps on a loop's descriptor cannot be woken by another.
  no_unparking,     ///< Nor can a parked waiter.
  no_alarm,         ///< The standby thread's timer never rings.
};

inline flaw planted = flaw::none;

inline rl::memory_order translate(std::memory_order order, rl::memory_order without_total_order,
                                  flaw relaxed_by) {
  if (planted == relaxed_by || order == std::memory_order_relaxed) return rl::mo_relaxed;
  if (order == std::memory_order_seq_cst && planted != flaw::no_total_order) return rl::mo_seq_cst;
  return without_total_order;
}

struct sync {
  template <class T>
  class atomic {
   public:
    atomic(T value = 0) { value_.store(value, rl::mo_relaxed, RL_INFO); }  // NOLINT(*-explicit-*)

    T load(std::memory_order order) const {
      return value_.load(translate(order, rl::mo_acquire, flaw::relaxed_loads), RL_INFO);
    }
    void store(T value, std::memory_order order) {
      value_.store(value, translate(order, rl::mo_release, flaw::relaxed_stores), RL_INFO);
    }
    bool compare_exchange_weak(T& expected, T value, std::memory_order order) {
      if (planted == flaw::split_updates) return compare_exchange_strong(expected, value, order);
      return value_.compare_exchange_weak(expected, value, for_update(order), RL_INFO);
    }
    bool compare_exchange_strong(T& expected, T value, std::memory_order order) {
      if (planted != flaw::split_updates) {
        return value_.compare_exchange_strong(expected, value, for_update(order), RL_INFO);
      }
      const T found = load(order);
      if (found == expected) store(value, order);
      return found == std::exchange(expected, found);
    }
    T fetch_add(T value, std::memory_order order) {
      return value_.fetch_add(value, for_update(order), RL_INFO);
    }
    T fetch_or(T value, std::memory_order order) {
      return value_.fetch_or(value, for_update(order), RL_INFO);
    }
    T fetch_and(T value, std::memory_order order) {
      return value_.fetch_and(value, for_update(order), RL_INFO);
    }

   private:
    static rl::memory_order for_update(std::memory_order order) {
      return translate(order, rl::mo_acq_rel, flaw::relaxed_updates);
    }

    rl::atomic<T> value_;
  };

  class mutex {
   public:
    void lock() { mutex_.lock(RL_INFO); }
    bool try_lock() { return mutex_.try_lock(RL_INFO); }
    void unlock() { mutex_.unlock(RL_INFO); }

   private:
    rl::mutex mutex_;
  };

  static constexpr unsigned rounds_before_blocking = 1;

  static void back_off(unsigned /*round*/) { rl::yield(1, RL_INFO); }
};

/// Relacy sees only its own variables, and a slot outlives the items made in it. So each address
/// that an item occupies gets a variable here, which is written whenever the item is touched.
class shadow_memory {
 public:
  shadow_memory() { current = this; }

  static void touch(const void* address) {
    for (cell& each : current->cells_) {
      if (each.address != nullptr && each.address != address) continue;
      each.address = address;
      each.variable(RL_INFO) = 0;
      return;
    }
    RL_ASSERT(!"the shadow memory is too small");
  }

 private:
  struct cell {
    const void* address = nullptr;
    rl::var<int> variable;
  };

  static inline shadow_memory* current = nullptr;
  std::array<cell, 48> cells_;
};

/// Move-only. A moved-from item has the number 0.
struct item {
  int number = 0;

  item(int value = 0) : number(value) { shadow_memory::touch(this); }  // NOLINT(*-explicit-*)
  item(item&& other) noexcept { *this = std::move(other); }
  item& operator=(item&& other) noexcept {
    shadow_memory::touch(&other);
    shadow_memory::touch(this);
    number = std::exchange(other.number, 0);
    return *this;
  }
  ~item() { shadow_memory::touch(this); }
};

/// Records which consumer received which item. Producer p numbers its items from 10 p + 11.
class delivery_log {
 public:
  static int number(unsigned producer, int index) {
    return static_cast<int>(producer + 1) * 10 + index + 1;
  }

  void sent(int number) { ++balance_.at(number); }

  void received(unsigned consumer, int number) {
    RL_ASSERT(number > 10);
    int& last = last_.at(consumer).at(number / 10);
    RL_ASSERT(number > last);
    last = number;
    --balance_.at(number);
  }

  void check_each_arrived_once() const {
    for (const int balance : balance_) RL_ASSERT(balance == 0);
  }

 private:
  std::array<int, 50> balance_{};
  std::array<std::array<int, 5>, 5> last_{};
};

}  // namespace model
