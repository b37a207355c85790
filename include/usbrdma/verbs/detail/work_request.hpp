#pragma once

// The description of one work request of a raw queue pair, and a list of them.

#include <array>
#include <optional>
#include <span>
#include <vector>

#include <usbrdma/memory/detail/buffer_list.hpp>
#include <usbrdma/verbs/completion.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

template <class R>
struct one_sge {
  using type = R;
};

template <buffer_list R>
struct one_sge<R> {
  using type = element_of<R>;
};

/// `R` if it is a buffer, and the type of its buffers if it is a list of them.
template <class R>
using sge_type = typename one_sge<R>::type;

/// The memory of a request on this side: one buffer, or a view of a list of them of any type.
class local_buffers {
 public:
  local_buffers() = default;

  template <readable_buffer R>
  static local_buffers of(R&& range) noexcept {
    local_buffers made;
    made.first_ = std::ranges::data(range);
    made.count_ = std::ranges::size(range);
    if constexpr (buffer_list<R>) {
      made.at_ = [](const void* list, std::size_t index) noexcept -> const_bytes {
        return std::as_bytes(span_of(static_cast<const element_of<R>*>(list)[index]));
      };
    } else {
      made.count_ *= sizeof(element_of<R>);
    }
    return made;
  }

  bool is_list() const noexcept { return at_ != nullptr; }
  std::size_t count() const noexcept { return is_list() ? count_ : 1; }

  bytes operator[](std::size_t index) const noexcept {
    if (is_list()) return unconst(at_(first_, index));
    return unconst({static_cast<const std::byte*>(first_), count_});
  }

  std::size_t size_bytes() const noexcept {
    std::size_t total = 0;
    for (std::size_t i = 0; i < count(); ++i) total += (*this)[i].size();
    return total;
  }

 private:
  const void* first_ = nullptr;
  std::size_t count_ = 0;  // Of the list's buffers, or of the one buffer's bytes.
  const_bytes (*at_)(const void* list, std::size_t index) noexcept = nullptr;
};

enum class verb : std::uint8_t { send, write, read, fetch_add, compare_swap, recv, recv_any };

inline const char* name_of(verb what) {
  constexpr std::array names{"send",         "write", "read",    "fetch_add",
                             "compare_swap", "recv",  "recv_any"};
  return names.at(static_cast<std::size_t>(what));
}

struct work_request {
  template <readable_buffer R>
  static work_request two_sided(verb what, R&& memory,
                                std::optional<verbs::immediate> data = {}) noexcept {
    return {.what = what,
            .immediate = data,
            .memory = local_buffers::of(memory),
            .element_size = sizeof(element_of<sge_type<R>>)};
  }

  template <readable_buffer R, class T>
  static work_request one_sided(verb what, R&& memory, remote<T> far,
                                std::optional<verbs::immediate> data = {}) noexcept {
    work_request made = two_sided(what, memory, data);
    made.far = {far.address(), far.key(), far.size()};
    return made;
  }

  /// It needs `memory` for the old value before it is posted.
  static work_request atomic(verb what, remote<std::uint64_t> far, std::uint64_t compare_or_add,
                             std::uint64_t swap = 0) noexcept {
    return {.what = what,
            .element_size = sizeof(std::uint64_t),
            .far = {far.address(), far.key(), far.size()},
            .compare_or_add = compare_or_add,
            .swap = swap};
  }

  bool is_receive() const noexcept { return what == verb::recv || what == verb::recv_any; }
  bool is_atomic() const noexcept { return what == verb::fetch_add || what == verb::compare_swap; }
  bool is_one_sided() const noexcept { return what != verb::send && !is_receive(); }
  bool fills_memory() const noexcept { return what != verb::send && what != verb::write; }

  struct remote_memory {
    std::uint64_t address = 0;
    std::uint64_t key = 0;
    std::size_t elements = 0;
  };

  verb what = verb::send;
  std::optional<verbs::immediate> immediate{};
  local_buffers memory{};
  std::size_t element_size = 1;
  remote_memory far{};
  std::uint64_t compare_or_add = 0;
  std::uint64_t swap = 0;
  /// Where a receive's outcome goes.
  verbs::completion* received = nullptr;
};

/// The requests of a `verbs::batch`. It copies their lists of buffers, and keeps its storage.
class work_list {
 public:
  std::size_t size() const noexcept { return entries_.size(); }

  work_request operator[](std::size_t index) const noexcept {
    const entry& chosen = entries_[index];
    work_request request = chosen.request;
    if (request.memory.is_list()) {
      request.memory = local_buffers::of(
          std::span(buffers_).subspan(chosen.first_buffer, request.memory.count()));
    }
    return request;
  }

  void add(const work_request& request) {
    require_idle();
    if (!entries_.empty() && entries_.front().request.is_receive() != request.is_receive()) {
      throw error(errc::invalid_argument,
                  "batch: receives have a queue of their own, so they need a batch of their own");
    }
    const std::size_t first = buffers_.size();
    if (request.memory.is_list()) {
      for (std::size_t i = 0; i < request.memory.count(); ++i)
        buffers_.push_back(request.memory[i]);
    }
    entries_.push_back({request, first});
  }

  void clear() {
    require_idle();
    entries_.clear();
    buffers_.clear();
  }

  /// Counts the operations that are posting this list.
  void begin_use() noexcept { ++uses_; }
  void end_use() noexcept { --uses_; }

 private:
  struct entry {
    work_request request;
    std::size_t first_buffer;
  };

  void require_idle() const {
    if (uses_ == 0) return;
    throw error(errc::invalid_argument, "batch: it cannot change until its post has ended");
  }

  std::vector<entry> entries_;
  std::vector<bytes> buffers_;
  std::size_t uses_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
