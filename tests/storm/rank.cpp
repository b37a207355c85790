// A rank of the randomised network test. It takes steps of messages and collectives, whose kinds
// and sizes all ranks draw alike, and checks every result.
//
//   rank SEED
//
// It reads the lines "compute MILLISECONDS" and "stop". After each step it prints "step NUMBER",
// and "NAME=BYTES_SENT" for each lane.

#include <poll.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include <usbrdma/usbrdma.hpp>

namespace ur = usbrdma;

namespace {

using word = std::uint32_t;
using words = std::span<const word>;

constexpr std::size_t most_words = std::size_t{1} << 17;
constexpr std::size_t offset_count = 4096;
/// Lets many tests share a machine.
constexpr std::chrono::milliseconds pause_between_steps{20};

/// Returns the next line of standard input, or an empty one if none waits.
std::string next_command() {
  pollfd input{STDIN_FILENO, POLLIN, 0};
  std::string line;
  if (::poll(&input, 1, 0) <= 0) return line;
  for (char letter = 0; ::read(STDIN_FILENO, &letter, 1) == 1; line += letter) {
    if (letter == '\n') return line;
  }
  throw std::runtime_error("the test has gone");
}

class workload {
 public:
  workload(ur::group& world, std::uint64_t seed)
      : world_(&world),
        ranks_(static_cast<std::size_t>(world.size())),
        own_(static_cast<std::size_t>(world.rank())),
        random_(seed),
        pool_(most_words + offset_count + ranks_),
        sums_(most_words + offset_count),
        results_(ranks_, std::vector<word>(most_words)) {
    for (word& each : pool_) each = static_cast<word>(random_());
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      for (std::size_t i = 0; i < sums_.size(); ++i) sums_[i] += pool_[i + rank];
    }
  }

  /// Yields whether all ranks go on, which they do unless one `wants_to_stop`.
  ur::task<bool> step(bool wants_to_stop) {
    ++step_;
    draw_input();
    std::vector<ur::task<>> messages;
    for (int other = 0; other < world_->size(); ++other) {
      if (other == world_->rank()) continue;
      messages.push_back(send_to(other));
      messages.push_back(receive_from(other));
    }
    co_await ur::when_all(std::move(messages));
    draw_input();
    co_await collective();
    std::array<int, 1> stops{wants_to_stop ? 1 : 0};
    co_await world_->all_reduce(stops, ur::reduce::max);
    report();
    co_return stops[0] == 0;
  }

 private:
  /// Half of the inputs are large enough to be spread over lanes.
  void draw_input() {
    const std::size_t limit = random_() % 2 == 0 ? most_words : most_words >> (random_() % 17);
    count_ = 1 + (random_() % limit);
    offset_ = random_() % offset_count;
  }

  /// No two ranks have the same input, and what an earlier step left in a buffer does not pass.
  words input_of(std::size_t rank) const { return words(pool_).subspan(offset_ + rank, count_); }
  words sums() const { return words(sums_).subspan(offset_, count_); }

  void check(const std::string& what, words got, words expected) const {
    if (got.size() == expected.size() &&
        std::memcmp(got.data(), expected.data(), got.size_bytes()) == 0)
      return;
    throw std::runtime_error("step " + std::to_string(step_) + ": wrong result of " + what);
  }

  ur::task<> send_to(int other) { co_await world_->peer(other).send(input_of(own_)); }

  ur::task<> receive_from(int other) {
    const auto from = static_cast<std::size_t>(other);
    const std::size_t count = co_await world_->peer(other).recv(results_[from]);
    check("recv from rank " + std::to_string(other), words(results_[from]).first(count),
          input_of(from));
  }

  ur::task<> collective() {
    const std::size_t block = count_ / ranks_;
    const std::span<word> out = std::span(results_[own_]).first(count_);
    const std::span<word> blocks_out = out.first(block * ranks_);
    const words blocks_in = input_of(own_).first(block * ranks_);
    const std::size_t root = random_() % ranks_;
    std::memcpy(out.data(), input_of(own_).data(), out.size_bytes());
    switch (random_() % 5) {
      case 0:
        co_await world_->all_reduce(out, ur::reduce::sum);
        check("all_reduce", out, sums());
        break;
      case 1:
        co_await world_->broadcast(out, static_cast<int>(root));
        check("broadcast", out, input_of(root));
        break;
      case 2:
        co_await world_->reduce_scatter(blocks_in, out.first(block), ur::reduce::sum);
        check("reduce_scatter", out.first(block), sums().subspan(own_ * block, block));
        break;
      case 3:
        co_await world_->all_gather(blocks_in.first(block), blocks_out);
        check_blocks("all_gather", blocks_out, 0);
        break;
      default:
        co_await world_->all_to_all(blocks_in, blocks_out);
        check_blocks("all_to_all", blocks_out, own_);
    }
  }

  /// Checks that `got` holds block `index` of each rank's input.
  void check_blocks(const std::string& what, words got, std::size_t index) const {
    const std::size_t block = got.size() / ranks_;
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      check(what, got.subspan(rank * block, block), input_of(rank).subspan(index * block, block));
    }
  }

  void report() const {
    std::string line = "step " + std::to_string(step_);
    for (int other = 0; other < world_->size(); ++other) {
      if (other == world_->rank()) continue;
      for (const ur::lane_info& lane : world_->peer(other).lanes()) {
        line += " " + lane.name + "=" + std::to_string(lane.bytes_sent);
      }
    }
    if (std::puts(line.c_str()) < 0 || std::fflush(stdout) != 0)
      throw std::runtime_error("cannot report to the test");
  }

  ur::group* world_;
  std::size_t ranks_;
  std::size_t own_;
  std::mt19937_64 random_;
  std::vector<word> pool_;
  std::vector<word> sums_;
  std::vector<std::vector<word>> results_;
  std::uint64_t step_ = 0;
  std::size_t count_ = 0;
  std::size_t offset_ = 0;
};

/// Blocks the loop at any point of a step, as another task of a user's would.
ur::task<> obey_commands(ur::context& ctx, bool& wants_to_stop) {
  while (!wants_to_stop) {
    co_await ctx.sleep(pause_between_steps);
    const std::string command = next_command();
    wants_to_stop |= command == "stop";
    if (command.starts_with("compute "))
      std::this_thread::sleep_for(std::chrono::milliseconds(std::stoi(command.substr(8))));
  }
}

ur::task<> take_steps(ur::context& ctx, workload& work, bool& wants_to_stop) {
  for (bool goes_on = true; goes_on;) {
    co_await ctx.sleep(pause_between_steps);
    goes_on = co_await work.step(wants_to_stop);
  }
  wants_to_stop = true;
}

ur::task<> run_rank(ur::context& ctx, std::uint64_t seed) {
  ur::group world = co_await ur::join(ctx);
  workload work(world, seed);
  bool wants_to_stop = false;
  co_await ur::when_all(obey_commands(ctx, wants_to_stop), take_steps(ctx, work, wants_to_stop));
  co_await world.close();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("usage: rank SEED");
  ur::context_options options;
  options.spin = {};  // Many tests share the machine.
  ur::context ctx(options);
  ctx.run(run_rank(ctx, std::stoull(argv[1])));
  return 0;
} catch (const std::exception& failure) {
  std::fprintf(stderr, "failed: %s\n", failure.what());
  return 1;
}
