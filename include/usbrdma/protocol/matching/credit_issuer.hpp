#pragma once

// The receiver's half of flow control.

#include <algorithm>

#include <usbrdma/protocol/matching/match_table.hpp>
#include <usbrdma/protocol/reliability/stream.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// Checks that the sender keeps within its credit, and returns that as messages are received. While
/// the sender has none for offers, it makes way for the messages that receives wait for.
class credit_issuer {
 public:
  credit_issuer(outgoing_stream& stream, match_table& table) : stream_(&stream), table_(&table) {}

  void charge_blocks(std::size_t blocks) {
    used_.blocks += blocks;
    expect(used_.blocks - reported_.blocks <= limits::eager_blocks, "credit of a small message");
  }

  void charge(const frame::offer& offer) {
    if (offer.wanted != 0) {
      expect(wanted_.find(offer.key) != nullptr, "tag of a wanted offer");
      wanted_.erase(offer.key);
    } else {
      expect(++used_.offers - reported_.offers <= limits::offers, "credit of an offer");
    }
  }

  void free_blocks(std::size_t blocks) { free(blocks, 0); }

  void free_offer() {
    if (extra_offers_ == 0) return free(0, 1);
    --extra_offers_;
    extend();
  }

  /// Returns credit early beside a message, so that it seldom needs a packet of its own.
  void piggyback() {
    if (freed_.blocks - reported_.blocks >= limits::eager_blocks / 32) report();
  }

  void on(const frame::blocked& blocked) {
    round_ = blocked.round;
    wanted_ = {};
    if (round_ == 0) return;
    free(0, 0);
    table_->for_each_tag([this](const match_key& key) { ask_for(key); });
    extend();
  }

  /// While the sender's offers are out of credit, tells the sender of a tag that a receive waits
  /// for.
  void ask_for(const match_key& key) {
    if (round_ == 0 || wanted_.find(key) != nullptr || wanted_.size() >= limits::wanted_tags)
      return;
    if (table_->first_exact_receive(key) == nullptr) return;
    wanted_[key] = true;
    stream_->put(frame::want{key, round_});
  }

  /// A `want` names one tag, so it cannot serve a masked receive. While one waits and the sender
  /// has no credit for offers, this returns the credit of offers that are still held.
  void extend() {
    if (round_ == 0 || used_.offers - freed_.offers != limits::offers) return;
    if (!table_->has_masked_receive() && wanted_.size() < limits::wanted_tags) return;
    const std::size_t count = std::min(limits::offers / 4, limits::extra_offers - extra_offers_);
    extra_offers_ += count;
    free(0, count);
  }

 private:
  void free(std::size_t blocks, std::size_t offers) {
    freed_.blocks += blocks;
    freed_.offers += offers;
    const std::size_t offer_batch = round_ != 0 ? 1 : limits::offers / 4;
    if (freed_.blocks - reported_.blocks < limits::eager_blocks / 8 &&
        freed_.offers - reported_.offers < offer_batch)
      return;
    report();
  }

  void report() {
    reported_ = freed_;
    stream_->put(reported_);
  }

  outgoing_stream* stream_;
  match_table* table_;
  frame::credit used_{};
  frame::credit freed_{};
  frame::credit reported_{};
  std::size_t extra_offers_ = 0;  // Held, though `freed_` counts them.
  flat_map<match_key, bool> wanted_;
  std::uint64_t round_ = 0;  // Nonzero while the sender's offers are out of credit.
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
