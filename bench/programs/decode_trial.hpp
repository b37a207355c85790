// The decode loop that every contender's all-reduce is timed in. Each rank computes, one of them
// for longer, and then all sum their floats in place. Every sum is checked.
//
//   while (trial.next()) all_reduce(trial.data());
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

class decode_trial {
 public:
  static constexpr const char* arguments =
      "BYTES COMPUTE_MICROSECONDS LEAD_MICROSECONDS ROUNDS FOLDER";
  static constexpr std::size_t argument_count = 5;

  decode_trial(int rank, int ranks, std::span<char* const> words) : rank_(rank), ranks_(ranks) {
    if (words.size() != argument_count)
      throw std::invalid_argument(std::string("give ") + arguments);
    data_.resize(std::stoul(words[0]) / sizeof(float));
    if (data_.size() < 2) throw std::invalid_argument("the size must be at least 8 bytes");
    compute_ = std::chrono::microseconds(std::stol(words[1]));
    lead_ = std::chrono::microseconds(std::stol(words[2]));
    rounds_ = std::stoul(words[3]);
    path_ = std::string(words[4]) + "/" + std::to_string(rank);
    times_.reserve(2 * rounds_);
  }

  std::span<float> data() { return data_; }

  /// Ends a round and computes for the next. False after the last, once the times of
  /// each call and return are in a file named after the rank.
  bool next() {
    const clock::time_point start = clock::now();
    if (round_ != 0) {
      times_.push_back(start);
      check();
    }
    if (round_++ == rounds_) return finish();
    std::ranges::fill(data_, value(rank_ + 1));
    const bool is_late = static_cast<int>(same_on_all_ranks_() % ranks_) == rank_;
    const clock::time_point end = start + compute_ + (is_late ? lead_ : clock::duration());
    while (clock::now() < end) continue;
    times_.push_back(clock::now());
    return true;
  }

 private:
  using clock = std::chrono::steady_clock;

  float value(int factor) const { return static_cast<float>(((round_ % 1009) + 1) * factor); }

  // A comparison of bytes is quick enough to fit into the computing at every size.
  void check() const {
    const std::span bytes = std::as_bytes(std::span(data_));
    const bool all_alike =
        std::memcmp(bytes.data(), &bytes[sizeof(float)], bytes.size() - sizeof(float)) == 0;
    if (!all_alike || data_[0] != value(ranks_ * (ranks_ + 1) / 2))
      throw std::runtime_error("a wrong sum");
  }

  bool finish() const {
    std::ofstream out(path_);
    for (const clock::time_point time : times_) out << time.time_since_epoch().count() << '\n';
    if (!out.flush()) throw std::runtime_error("cannot write " + path_);
    return false;
  }

  int rank_;
  int ranks_;
  std::vector<float> data_;
  clock::duration compute_{};
  clock::duration lead_{};
  std::size_t rounds_ = 0;
  std::string path_;
  std::size_t round_ = 0;
  std::mt19937 same_on_all_ranks_{1};
  std::vector<clock::time_point> times_;
};
