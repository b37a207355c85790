// Decodes with a small transformer whose layers are split over the ranks, as in Megatron: each rank
// holds some attention heads and a slice of each MLP, so a layer costs two all-reduces. Rank 0 then
// runs the whole model alone, and compares.
//
//   usbrdma run -n 2 -- tensor_parallel [TOKENS]

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <span>
#include <string_view>
#include <vector>

#include <usbrdma/usbrdma.hpp>

namespace ur = usbrdma;

namespace {

constexpr int layer_count = 4;
constexpr int head_count = 8;
constexpr int head_width = 32;
constexpr int width = head_count * head_width;
constexpr int mlp_width = 768;
constexpr int vocabulary = 512;

using floats = std::vector<float>;

struct interval {
  int begin;
  int end;
};

/// The part of `total` things that falls to a rank. The parts need not be equal.
interval share(int total, int rank, int ranks, int unit = 1) {
  return {total * rank / ranks * unit, total * (rank + 1) / ranks * unit};
}

float dot(const float* a, const float* b, std::size_t count) {
  return std::transform_reduce(a, a + count, b, 0.0F);
}

/// A block of a random matrix. A weight depends only on its place, so no rank needs the whole.
class matrix {
 public:
  matrix(std::uint64_t seed, interval rows, interval columns)
      : rows_(rows.end - rows.begin), columns_(columns.end - columns.begin) {
    for (std::uint64_t row = rows.begin; row < std::uint64_t(rows.end); ++row) {
      for (std::uint64_t column = columns.begin; column < std::uint64_t(columns.end); ++column) {
        std::uint64_t bits = ((seed << 40) + (row << 20) + column) * 0x9e37'79b9'7f4a'7c15U;
        bits = (bits ^ (bits >> 31)) * 0xbf58'476d'1ce4'e5b9U;
        weights_.push_back((static_cast<float>(bits >> 40) * 0x1p-24F - 0.5F) / 5);
      }
    }
  }

  std::span<const float> row(std::size_t index) const {
    return std::span(weights_).subspan(index * columns_, columns_);
  }

  floats operator*(const floats& x) const {
    floats y(rows_);
    for (std::size_t i = 0; i < rows_; ++i) y[i] = dot(row(i).data(), x.data(), columns_);
    return y;
  }

 private:
  std::size_t rows_;
  std::size_t columns_;
  floats weights_;
};

floats normalised(floats x) {
  const float scale = 1 / std::sqrt(dot(x.data(), x.data(), x.size()) / width + 1e-6F);
  for (float& value : x) value *= scale;
  return x;
}

/// One rank's part of a layer. Both halves give a partial sum of the layer's output.
class layer {
 public:
  layer(std::uint64_t seed, interval heads, interval hidden)
      : query_(seed, heads, all),
        key_(seed + 1, heads, all),
        value_(seed + 2, heads, all),
        output_(seed + 3, all, heads),
        gate_(seed + 4, hidden, all),
        up_(seed + 5, hidden, all),
        down_(seed + 6, all, hidden) {}

  floats attend(const floats& x) {
    const floats query = query_ * x;
    keys_.push_back(key_ * x);
    values_.push_back(value_ * x);
    floats mixed(query.size());
    floats scores(keys_.size());
    for (std::size_t head = 0; head < query.size(); head += head_width) {
      for (std::size_t t = 0; t < scores.size(); ++t) {
        scores[t] = dot(&query[head], &keys_[t][head], head_width) / std::sqrt(float{head_width});
      }
      const float highest = std::ranges::max(scores);
      for (float& score : scores) score = std::exp(score - highest);
      const float total = std::reduce(scores.begin(), scores.end());
      for (std::size_t t = 0; t < scores.size(); ++t) {
        for (std::size_t i = head; i < head + head_width; ++i) {
          mixed[i] += scores[t] / total * values_[t][i];
        }
      }
    }
    return output_ * mixed;
  }

  floats feed_forward(const floats& x) const {
    const floats gate = gate_ * x;
    floats hidden = up_ * x;
    for (std::size_t i = 0; i < hidden.size(); ++i) hidden[i] *= gate[i] / (1 + std::exp(-gate[i]));
    return down_ * hidden;
  }

 private:
  static constexpr interval all{0, width};

  matrix query_, key_, value_, output_, gate_, up_, down_;
  std::vector<floats> keys_, values_;
};

class transformer {
 public:
  /// With no group, it is the whole model.
  explicit transformer(ur::group* world) : world_(world) {
    const int rank = world != nullptr ? world->rank() : 0;
    const int ranks = world != nullptr ? world->size() : 1;
    for (int i = 1; i <= layer_count; ++i) {
      layers_.emplace_back(8 * i, share(head_count, rank, ranks, head_width),
                           share(mlp_width, rank, ranks));
    }
  }

  /// The logits of the token after `token`.
  ur::task<floats> step(std::size_t token) {
    floats x(embedding_.row(token).begin(), embedding_.row(token).end());
    for (layer& each : layers_) {
      co_await add_over_ranks(x, each.attend(normalised(x)));
      co_await add_over_ranks(x, each.feed_forward(normalised(x)));
    }
    co_return unembedding_* normalised(x);
  }

 private:
  ur::task<> add_over_ranks(floats& x, floats partial) {
    if (world_ != nullptr) co_await world_->all_reduce(partial, ur::reduce::sum);
    for (std::size_t i = 0; i < x.size(); ++i) x[i] += partial[i];
  }

  ur::group* world_;
  matrix embedding_{0, {0, vocabulary}, {0, width}};
  matrix unembedding_{1, {0, vocabulary}, {0, width}};
  std::vector<layer> layers_;
};

struct decoded {
  std::size_t input;
  floats logits;
};

/// The largest gap between the logits of `steps` and those of one process given the same tokens.
ur::task<float> largest_error(const std::vector<decoded>& steps) {
  transformer whole(nullptr);
  float largest = 0;
  for (const decoded& step : steps) {
    const floats expected = co_await whole.step(step.input);
    for (std::size_t i = 0; i < expected.size(); ++i) {
      const float gap = std::abs(expected[i] - step.logits[i]);
      largest = std::isnan(gap) ? INFINITY : std::max(largest, gap);
    }
  }
  co_return largest;
}

ur::task<bool> decode(ur::context& ctx, int tokens) {
  ur::group world = co_await ur::join(ctx);
  const int rank = world.rank();
  const int ranks = world.size();
  transformer model(&world);
  co_await world.barrier();

  const auto start = std::chrono::steady_clock::now();
  std::vector<decoded> steps;
  for (std::size_t token = 1; std::ssize(steps) < tokens;) {
    floats logits = co_await model.step(token);
    // An all-reduce gives every rank the same bits, so all pick the same token unasked.
    const auto next = static_cast<std::size_t>(std::ranges::max_element(logits) - logits.begin());
    steps.push_back({std::exchange(token, next), std::move(logits)});
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  co_await world.close();
  if (rank != 0) co_return true;

  const float error = co_await largest_error(steps);
  const bool same = error < 1e-3F;
  std::printf("%d tokens on %d ranks: %.1f tokens a second\n", tokens, ranks,
              tokens / elapsed.count());
  std::printf("the logits %s those of one process (largest gap %.2g)\n",
              same ? "match" : "DIFFER FROM", error);
  co_return same;
}

}  // namespace

int main(int argc, char** argv) try {
  int tokens = 0;
  const std::string_view text = argc > 1 ? argv[1] : "128";
  if (argc > 2 || std::from_chars(text.begin(), text.end(), tokens).ptr != text.end() ||
      tokens < 1) {
    std::fprintf(stderr, "usage: tensor_parallel [TOKENS]\n");
    return 2;
  }
  ur::context ctx;
  return ctx.run(decode(ctx, tokens)) ? 0 : 1;
} catch (const std::exception& failure) {
  std::fprintf(stderr, "tensor_parallel: %s\n", failure.what());
  return 1;
}
