// The loop that every contender's all-reduce is timed in: a float sum, in place, in plain memory.
//
//   while (trial.next()) all_reduce(trial.data());
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

class all_reduce_trial {
 public:
  /// The arguments are the size in bytes, and how many seconds to run for.
  all_reduce_trial(int rank, int ranks, const std::string& bytes, const std::string& seconds)
      : rank_(rank), ranks_(ranks), seconds_(std::stod(seconds)), data_(std::stoul(bytes) / 4) {
    if (data_.empty()) throw std::invalid_argument("the size must be at least 4 bytes");
    times_.reserve(1 << 22);
  }

  std::span<float> data() { return data_; }

  /// Prepares the next call. False once the last has been checked, and rank 0 has printed JSON.
  bool next() {
    const clock::time_point now = clock::now();
    if (stage_ == stage::timed) times_.push_back(now - last_);
    last_ = now;
    if (stage_ == stage::checked) return finish();
    // The sum of the first element tells every rank at once that rank 0 has seen enough.
    if (data_[0] != 0) {
      stage_ = stage_ == stage::warming ? stage::timed : stage::checked;
      stage_start_ = now;
      data_[0] = 0;
    }
    if (stage_ == stage::checked) {
      for (std::size_t i = 0; i < data_.size(); ++i) data_[i] = value(i, rank_ + 1);
    } else if (rank_ == 0) {
      const std::chrono::duration<double> elapsed = now - stage_start_;
      if (elapsed.count() > (stage_ == stage::warming ? seconds_ / 5 : seconds_)) data_[0] = 1;
    }
    return true;
  }

 private:
  using clock = std::chrono::steady_clock;
  enum class stage { warming, timed, checked };

  static float value(std::size_t index, int factor) {
    return static_cast<float>(index % 1009) * static_cast<float>(factor);
  }

  bool finish() {
    for (std::size_t i = 0; i < data_.size(); ++i) {
      if (data_[i] != value(i, ranks_ * (ranks_ + 1) / 2)) throw std::runtime_error("a wrong sum");
    }
    if (rank_ != 0) return false;
    std::chrono::duration<double> total{};
    for (const auto time : times_) total += time;
    std::sort(times_.begin(), times_.end());
    std::printf("{\"calls\": %zu, \"mean_seconds\": %.9f, \"median_seconds\": %.9f}\n",
                times_.size(), total.count() / static_cast<double>(times_.size()),
                times_[times_.size() / 2].count());
    return false;
  }

  int rank_;
  int ranks_;
  double seconds_;
  std::vector<float> data_;
  stage stage_ = stage::warming;
  clock::time_point stage_start_ = clock::now();
  clock::time_point last_;
  std::vector<std::chrono::duration<double>> times_;
};
