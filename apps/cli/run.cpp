// `usbrdma run`: starts the ranks of a job on this machine.

#include <netinet/in.h>
#include <poll.h>
#include <sys/signalfd.h>
#include <sys/socket.h>

#include <chrono>
#include <cstdlib>
#include <memory>
#include <random>
#include <vector>

#include <usbrdma/io/socket.hpp>

#include "commands.hpp"
#include "process_family.hpp"
#include "program_arguments.hpp"

namespace cli {
namespace {

struct run_options {
  int ranks = 0;
  bool keep_going = false;
  bool no_prefix = false;
  double grace = 2;
  std::vector<std::string> command;
};

/// A free loopback port. It stays bound, which keeps the kernel from handing it to anyone else but
/// lets rank 0 listen on it.
class reserved_port {
 public:
  reserved_port() : socket_(checked(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket")) {
    const int on = 1;
    address_.sin_family = AF_INET;
    address_.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    address_.sin_port = htons(wanted_port());
    auto* address = reinterpret_cast<sockaddr*>(&address_);
    socklen_t size = sizeof address_;
    checked(::setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on), "setsockopt");
    checked(::bind(socket_.get(), address, size), "cannot find a free port on 127.0.0.1");
    checked(::getsockname(socket_.get(), address, &size), "getsockname");
  }

  std::string address() const { return format("127.0.0.1:%d", ntohs(address_.sin_port)); }

 private:
  /// Zero leaves the choice to the kernel. Only the library knows how to keep to USBRDMA_PORTS.
  static std::uint16_t wanted_port() {
    if (std::getenv("USBRDMA_PORTS") == nullptr) return 0;
    usbrdma::context ctx;
    const std::string picked = usbrdma::acceptor(ctx, "127.0.0.1:0").address();
    return static_cast<std::uint16_t>(std::stoi(picked.substr(picked.rfind(':') + 1)));
  }

  owned_descriptor socket_;
  sockaddr_in address_{};
};

/// Copies one output of a rank to ours in whole lines, so that ranks never mix within one.
class line_relay {
 public:
  line_relay(owned_descriptor from, std::FILE* to, std::string prefix)
      : from_(std::move(from)), to_(to), prefix_(std::move(prefix)) {
    checked(::fcntl(from_.get(), F_SETFL, O_NONBLOCK), "fcntl");
  }

  /// Negative once the output has ended.
  int descriptor() const { return from_.get(); }

  /// Returns whether there was anything to read.
  bool pump() {
    if (descriptor() < 0) return false;
    std::array<char, 65536> block;
    const ssize_t count = ::read(descriptor(), block.data(), block.size());
    if (count < 0 && errno == EAGAIN) return false;
    pending_.append(block.data(), static_cast<std::size_t>(checked(count, "reading from a rank")));
    emit(pending_.rfind('\n') + 1);
    if (count == 0) from_ = {};
    if (count == 0 || pending_.size() >= longest_line) finish_line();
    return count > 0;
  }

  void finish_line() {
    if (pending_.empty()) return;
    pending_ += '\n';
    emit(pending_.size());
  }

 private:
  static constexpr std::size_t longest_line = std::size_t{1} << 20;

  void emit(std::size_t length) {
    std::string text;
    for (std::size_t start = 0; start < length;) {
      const std::size_t end = pending_.find('\n', start) + 1;
      text.append(prefix_).append(pending_, start, end - start);
      start = end;
    }
    pending_.erase(0, length);
    if (std::fwrite(text.data(), 1, text.size(), to_) != text.size() || std::fflush(to_) != 0) {
      checked(-1, "cannot pass on the output of a rank");
    }
  }

  owned_descriptor from_;
  std::FILE* to_;
  std::string prefix_;
  std::string pending_;
};

class local_job {
 public:
  explicit local_job(const run_options& options) : options_(options) {
    std::random_device random;
    const std::string name = format("run-%08x%08x", random(), random());
    for (int rank = 0; rank < options.ranks; ++rank) start(rank, name);
  }

  /// Returns the status of the first failure, or 0.
  int supervise() {
    while (living_ > 0) {
      wait_for_news();
      if (next_signal_ != 0 && clock::now() >= deadline_) send(next_signal_);
    }
    family_.kill_all();
    for (line_relay& relay : relays_) {
      drain(relay);
      relay.finish_line();
    }
    return status_;
  }

 private:
  using clock = std::chrono::steady_clock;

  void start(int rank, const std::string& job_name) {
    pipe_ends output;
    pipe_ends errors;
    // Only the foreground process group may read a terminal, and the ranks are not in it.
    const bool has_input = rank == 0 && ::isatty(STDIN_FILENO) == 0;
    const process_family::variables variables{{"USBRDMA_RANK", std::to_string(rank)},
                                              {"USBRDMA_SIZE", std::to_string(options_.ranks)},
                                              {"USBRDMA_COORDINATOR", port_.address()},
                                              {"USBRDMA_JOB", job_name}};
    ranks_.push_back(family_.start(options_.command, variables, has_input, output.in, errors.in));
    ++living_;
    const int width = static_cast<int>(std::to_string(options_.ranks - 1).size());
    const std::string prefix = options_.no_prefix ? "" : format("[%*d] ", width, rank);
    relays_.emplace_back(std::move(output.out), stdout, prefix);
    relays_.emplace_back(std::move(errors.out), stderr, prefix);
  }

  void wait_for_news() {
    std::vector<pollfd> watched{{family_.signals(), POLLIN, 0}};
    for (const line_relay& relay : relays_) watched.push_back({relay.descriptor(), POLLIN, 0});
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline_ - clock::now());
    const int limit = next_signal_ == 0 ? -1 : static_cast<int>(std::max<long>(left.count(), 0));
    if (::poll(watched.data(), watched.size(), limit) < 0 && errno != EINTR) checked(-1, "poll");
    for (std::size_t i = 0; i < relays_.size(); ++i) {
      if (watched[i + 1].revents != 0) relays_[i].pump();
    }
    if (watched[0].revents == 0) return;

    signalfd_siginfo news{};
    checked(::read(family_.signals(), &news, sizeof news), "reading a signal");
    const int number = static_cast<int>(news.ssi_signo);
    if (number != SIGCHLD) {
      if (status_ == 0) status_ = 128 + number;
      return send(next_signal_ == SIGKILL ? SIGKILL : number);
    }
    // Several ends may share one signal, which names the earliest.
    reap(static_cast<pid_t>(news.ssi_pid));
    while (reap(-1)) continue;
  }

  bool reap(pid_t which) {
    int outcome = 0;
    const pid_t ended = ::waitpid(which, &outcome, WNOHANG);
    if (ended <= 0) return false;
    const auto rank = static_cast<std::size_t>(std::ranges::find(ranks_, ended) - ranks_.begin());
    if (rank == ranks_.size()) return true;
    ranks_[rank] = 0;
    --living_;
    const bool was_stopped = next_signal_ == SIGKILL || killed_;
    if (outcome != 0 && !was_stopped) note_failure(rank, outcome);
    return true;
  }

  void note_failure(std::size_t rank, int outcome) {
    drain(relays_[2 * rank]);
    drain(relays_[2 * rank + 1]);
    if (WIFSIGNALED(outcome)) {
      std::fprintf(stderr, "usbrdma: rank %zu was ended by signal %d (%s)\n", rank,
                   WTERMSIG(outcome), ::strsignal(WTERMSIG(outcome)));
    } else {
      std::fprintf(stderr, "usbrdma: rank %zu exited with status %d\n", rank, WEXITSTATUS(outcome));
    }
    if (status_ != 0) return;
    status_ = WIFSIGNALED(outcome) ? 128 + WTERMSIG(outcome) : WEXITSTATUS(outcome);
    // The others get a moment to notice, and to say what they saw.
    if (!options_.keep_going) schedule(SIGTERM);
  }

  /// Bounded, since what a rank left running may write without end.
  static void drain(line_relay& relay) {
    for (int blocks = 0; blocks < 32 && relay.pump(); ++blocks) continue;
  }

  void send(int number) {
    family_.signal(number);
    for (const pid_t rank : ranks_) {
      if (rank != 0 && !family_.is_in_group(rank)) ::kill(rank, number);
    }
    killed_ = number == SIGKILL;
    schedule(killed_ ? 0 : SIGKILL);
  }

  void schedule(int number) {
    next_signal_ = number;
    deadline_ = clock::now() + std::chrono::milliseconds(std::llround(options_.grace * 1e3));
  }

  run_options options_;
  process_family family_;
  reserved_port port_;
  std::vector<pid_t> ranks_;  // 0 once reaped.
  std::vector<line_relay> relays_;
  int living_ = 0;
  int status_ = 0;
  int next_signal_ = 0;
  bool killed_ = false;
  clock::time_point deadline_;
};

}  // namespace

void add_run_command(CLI::App& app) {
  auto options = std::make_shared<run_options>();
  CLI::App* command = app.add_subcommand("run", "Start the ranks of a job on this machine");
  command->footer(
      "Example: usbrdma run -n 4 -- ./decode --tokens 64\n"
      "The exit status is that of the first rank to fail.");
  command->add_option("-n,--ranks", options->ranks, "How many ranks to start, up to 256")
      ->required()
      ->check(CLI::Range(1, 256).description(""))
      ->type_name("N");
  command->add_flag("--keep-going", options->keep_going, "Let the others finish when a rank fails");
  command->add_flag("--no-prefix", options->no_prefix, "Do not put the rank before each line");
  command
      ->add_option("--grace", options->grace, "Seconds from a failure to SIGTERM, and to SIGKILL")
      ->check(seconds_between(0, 86400))
      ->type_name("S")
      ->capture_default_str();

  run_with_program(*command, [options](std::vector<std::string> words) {
    options->command = std::move(words);
    const int status = local_job(*options).supervise();
    if (status != 0) throw CLI::RuntimeError(status);
  });
}

}  // namespace cli
