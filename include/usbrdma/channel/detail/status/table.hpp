#pragma once

// Shares out a loop's status file among its channels, and publishes their last lane events.

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/channel/detail/status/format.hpp>
#include <usbrdma/channel/options.hpp>
#include <usbrdma/core/detail/record.hpp>
#include <usbrdma/io/detail/loop/event_loop.hpp>
#include <usbrdma/io/detail/status_file.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// There is one for each loop that has channels. Only `add_channel` and `add_event` allocate.
class status_table : immovable {
 public:
  /// A channel's place in the table.
  struct entry {
    std::uint64_t number = 0;
    std::optional<std::size_t> slot;  // It has none while the file is full.
  };

  explicit status_table(event_loop& loop) : file_(&loop.service<status_file>()) {
    if (is_on()) record_.reserve(status_slot::capacity);
  }

  bool is_on() const noexcept { return file_->size() > 0; }

  [[gnu::cold]] entry add_channel() {
    if (free_.empty() && next_unused_ == file_->size()) file_->grow();
    free_.reserve(file_->size());
    const entry added{++last_number_, take_slot()};
    if (!added.slot) set_omitted(omitted_ + 1);
    return added;
  }

  /// Whether the channel has a slot. If it had none, it takes one that has become free.
  bool find_slot(entry& channel) noexcept {
    if (channel.slot) return true;
    channel.slot = take_slot();
    if (channel.slot) set_omitted(omitted_ - 1);
    return channel.slot.has_value();
  }

  void remove_channel(const entry& channel) noexcept {
    if (!channel.slot) return set_omitted(omitted_ - 1);
    file_->write(*channel.slot, {});
    free_.push_back(*channel.slot);
  }

  /// An empty record, with room for all that fits a slot.
  record_writer& begin_record() noexcept {
    record_.clear();
    return record_;
  }

  void publish_record(std::size_t slot) noexcept { file_->write(slot, record_.data()); }

  /// An empty `lane` stands for the whole channel.
  [[gnu::cold]] void add_event(std::string_view peer, std::string_view lane, lane_state state,
                               std::string_view reason) {
    const std::chrono::nanoseconds time = std::chrono::system_clock::now().time_since_epoch();
    record_writer event;
    event.put(status_format::event_figures{.time = static_cast<std::uint64_t>(time.count()),
                                           .state = static_cast<std::uint64_t>(state)});
    for (const std::string_view text : {peer, lane, reason})
      event.put(text.substr(0, longest_text));
    events_.push_back(event.data());
    events_size_ += events_.back().size();
    while (events_.size() > status_format::max_events || events_size_ > room_for_events) {
      events_size_ -= events_.front().size();
      events_.erase(events_.begin());
    }
    publish_summary();
  }

 private:
  static constexpr std::size_t longest_text = 256;
  static constexpr std::size_t room_for_events =
      status_slot::capacity - sizeof(std::uint32_t) - sizeof(std::uint8_t);

  std::optional<std::size_t> take_slot() noexcept {
    if (!free_.empty()) {
      const std::size_t slot = free_.back();
      free_.pop_back();
      return slot;
    }
    if (next_unused_ == file_->size()) return std::nullopt;
    return next_unused_++;
  }

  void set_omitted(std::uint32_t count) noexcept {
    omitted_ = count;
    publish_summary();
  }

  void publish_summary() noexcept {
    begin_record().put(omitted_).put(static_cast<std::uint8_t>(events_.size()));
    for (const std::string& event : events_) record_.append(event);
    publish_record(status_format::summary_slot);
  }

  status_file* file_;
  record_writer record_;
  std::vector<std::size_t> free_;
  std::size_t next_unused_ = status_format::summary_slot + 1;
  std::uint64_t last_number_ = 0;
  std::uint32_t omitted_ = 0;
  std::vector<std::string> events_;  // Encoded, with the oldest first.
  std::size_t events_size_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
