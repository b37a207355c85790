#pragma once

// The receives that wait for a message and the messages that wait for a receive, in matching order.

#include <algorithm>
#include <vector>

#include <usbrdma/protocol/wire.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

struct in_arrival_order;

/// What matching needs to know of a message.
struct envelope : list_node<in_tag>, list_node<in_arrival_order> {
  match_key key;
  std::uint64_t serial = 0;  // Its place in the order of arrival.
};

/// The tags that a masked receive takes. The ignored bits of `key.tag` are zero.
struct tag_pattern {
  tag_pattern() = default;
  tag_pattern(const match_key& any_match, std::uint64_t ignored_bits) noexcept
      : key{any_match.tag & ~ignored_bits, any_match.space}, ignored(ignored_bits) {}

  bool operator==(const tag_pattern&) const = default;
  bool matches(const match_key& other) const noexcept {
    return tag_pattern(other, ignored) == *this;
  }

  match_key key;
  std::uint64_t ignored = 0;
};

constexpr std::uint64_t hash_of(const tag_pattern& pattern) noexcept {
  return hash_of(hash_of(pattern.key) ^ pattern.ignored);
}

/// A message goes to the earliest receive that it matches, and a receive takes the earliest
/// message, whether the receives are exact or masked.
///
/// An exact receive takes constant time. A message takes one look-up, and one more for each
/// distinct mask that is posted. A masked receive walks the waiting messages up to its match.
class match_table {
 public:
  /// The earliest message for `recv`, which stays in the table, or null.
  envelope* find_message(const request& recv) noexcept {
    if (!recv.is_masked()) {
      const tag_queues* tag = tags_.find(recv.key);
      return tag != nullptr ? tag->unexpected.front() : nullptr;
    }
    const tag_pattern pattern = pattern_of(recv);
    for (envelope& message : arrivals_) {
      if (pattern.matches(message.key)) return &message;
    }
    return nullptr;
  }

  /// Removes and returns the earliest receive or probe for a message with `key`, or null.
  request* take_receive(const match_key& key) noexcept {
    tag_queues* tag = tags_.find(key);
    request* earliest = tag != nullptr ? tag->posted.front() : nullptr;
    for (const mask_use& mask : masks_) {
      const list<request, request>* posted = masked_.find({key, mask.ignored});
      if (posted != nullptr && (earliest == nullptr || posted->front()->serial < earliest->serial))
        earliest = posted->front();
    }
    if (earliest != nullptr)
      earliest->is_masked() ? remove_masked(*earliest) : remove_exact(*earliest, *tag);
    return earliest;
  }

  /// No message in the table may match `recv`.
  void add(request& recv) {
    if (!recv.is_masked()) return insert_in_order(tags_[recv.key].posted, recv);
    insert_in_order(masked_[pattern_of(recv)], recv);
    const auto mask = use_of(recv.ignored_tag_bits);
    if (mask == masks_.end()) return masks_.push_back({recv.ignored_tag_bits, 1});
    ++mask->receives;
  }

  /// No receive in the table may match `message`.
  void add(envelope& message) {
    insert_in_order(tags_[message.key].unexpected, message);
    insert_in_order(arrivals_, message);
  }

  void remove(request& recv) noexcept {
    recv.is_masked() ? remove_masked(recv) : remove_exact(recv, *tags_.find(recv.key));
  }

  void remove(envelope& message) noexcept {
    arrivals_.erase(message);
    list<envelope, in_tag>& unexpected = tags_.find(message.key)->unexpected;
    unexpected.erase(message);
    if (unexpected.empty()) tags_.erase(message.key);
  }

  /// Earliest first.
  const list<envelope, in_arrival_order>& messages() const noexcept { return arrivals_; }

  bool has_masked_receive() const noexcept { return !masks_.empty(); }

  /// The earliest exact receive or probe for `key`, which stays in the table, or null.
  request* first_exact_receive(const match_key& key) noexcept {
    const tag_queues* tag = tags_.find(key);
    return tag != nullptr ? tag->posted.front() : nullptr;
  }

  /// Calls `visit(key)` for each tag that has an exact receive or a message. It must change nothing
  /// here.
  template <class Visit>
  void for_each_tag(Visit visit) {
    tags_.for_each([&](const match_key& key, const tag_queues&) { visit(key); });
  }

 private:
  /// The exact receives and the messages of one tag. Just one of the lists is non-empty.
  struct tag_queues {
    list<request, request> posted;
    list<envelope, in_tag> unexpected;
  };

  struct mask_use {
    std::uint64_t ignored;
    std::size_t receives;
  };

  static tag_pattern pattern_of(const request& recv) noexcept {
    return {recv.key, recv.ignored_tag_bits};
  }

  /// Inserts by serial number, which is nearly always at the back. The exception is a receive or a
  /// message that returns from a stopped transfer.
  template <class T, class Tag>
  static void insert_in_order(list<T, Tag>& queue, T& item) noexcept {
    if (queue.empty() || queue.back()->serial < item.serial) return queue.push_back(item);
    for (T& other : queue) {
      if (other.serial > item.serial) return queue.insert_before(&other, item);
    }
  }

  std::vector<mask_use>::iterator use_of(std::uint64_t ignored) noexcept {
    return std::ranges::find(masks_, ignored, &mask_use::ignored);
  }

  void remove_exact(request& recv, tag_queues& tag) noexcept {
    tag.posted.erase(recv);
    if (tag.posted.empty()) tags_.erase(recv.key);
  }

  void remove_masked(request& recv) noexcept {
    list<request, request>& posted = *masked_.find(pattern_of(recv));
    posted.erase(recv);
    if (posted.empty()) masked_.erase(pattern_of(recv));
    const auto mask = use_of(recv.ignored_tag_bits);
    if (--mask->receives == 0) masks_.erase(mask);
  }

  flat_map<match_key, tag_queues> tags_;
  list<envelope, in_arrival_order> arrivals_;
  std::vector<mask_use> masks_;
  flat_map<tag_pattern, list<request, request>> masked_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
