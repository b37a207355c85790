// One ssh process, and the rank at its far end.
#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <optional>
#include <string>

#include <usbrdma/core/when.hpp>

#include "protocol.hpp"
#include "ranks.hpp"

namespace cli::ssh {

/// Unlike the children of a `process_family`, ssh stays in this process's group, so that it can ask
/// on the terminal for a password. What it leaves running, such as a shared connection, is spared.
class session {
 public:
  using time_point = std::chrono::steady_clock::time_point;

  /// `mask` is the signal mask that ssh starts with.
  session(usbrdma::context& ctx, const launch_options& options, std::string host,
          const sigset_t& mask)
      : session(ctx, options, std::move(host), mask, {}) {}

  session(const session&) = delete;
  session& operator=(const session&) = delete;

  ~session() {
    // SIGTERM lets it restore the terminal, if it is at a prompt.
    if (!has_ended()) ::kill(process_, SIGTERM);
    for (int tries = 0; tries < 100 && !has_ended(); ++tries) ::usleep(5000);
    if (!has_ended() && ::kill(process_, SIGKILL) == 0) ::waitpid(process_, nullptr, 0);
  }

  const std::string& host() const { return host_; }

  /// Yields what is wrong with the host, or nothing once the same version of the tool has answered.
  usbrdma::task<std::optional<std::string>> await_greeting(time_point deadline) {
    auto first = co_await usbrdma::when_any(read_greeting(), give_up_at(deadline));
    if (auto& answer = std::get<0>(first)) co_return std::move(*answer);
    co_return host_ + " did not start usbrdma within the join timeout. Its login may hang.";
  }

  usbrdma::task<> send(const message& fields) { return input_.send(fields); }

  usbrdma::task<std::string> receive() {
    const std::optional<message> fields = co_await output_.receive();
    if (fields && fields->size() == 1) co_return fields->front();
    throw usbrdma::error(usbrdma::errc::peer_lost, host_ + " left before the group had formed");
  }

  /// Shows the standard error of ssh and of the rank, until both have closed it.
  usbrdma::task<> relay_errors() {
    for (;;) {
      const std::optional<std::string> line = co_await errors_.line();
      if (!line) co_return;
      show(*line);
    }
  }

  /// A rank that is still joining gives up when its input closes.
  usbrdma::task<> await_end(std::chrono::milliseconds limit) {
    input_.close();
    const auto deadline = std::chrono::steady_clock::now() + limit;
    while (!has_ended() && std::chrono::steady_clock::now() < deadline) {
      co_await ctx_->sleep(std::chrono::milliseconds(2));
    }
    for (int lines = 0; lines < 1000; ++lines) {
      const std::optional<std::string> line = errors_.ready_line();
      if (!line) break;
      show(*line);
    }
  }

 private:
  struct standard_pipes {
    pipe_ends input;
    pipe_ends output;
    pipe_ends errors;
  };

  session(usbrdma::context& ctx, const launch_options& options, std::string host,
          const sigset_t& mask, standard_pipes pipes)
      : ctx_(&ctx),
        options_(&options),
        host_(std::move(host)),
        input_(ctx, std::move(pipes.input.in)),
        output_(ctx, std::move(pipes.output.out)),
        errors_(ctx, std::move(pipes.errors.out)),
        process_(start(pipes, mask)) {}

  usbrdma::task<std::optional<std::string>> read_greeting() {
    // A login script may print first, and need not end its last line.
    for (int lines = 0; lines < 10'000; ++lines) {
      const std::optional<std::string> line = co_await output_.line();
      if (!line) {
        co_await await_end(std::chrono::seconds(5));
        co_return explain_end();
      }
      const std::size_t start = line->find(greeting_start);
      if (start == std::string::npos) continue;
      const std::string version = line->substr(start + greeting_start.size());
      if (version == own_version) co_return std::nullopt;
      co_return host_ + " has usbrdma " + printable(version) + ", and this machine has " +
          std::string(own_version) + ". Install the same on both.";
    }
    co_return host_ + " prints without end when ssh logs in";
  }

  usbrdma::task<> give_up_at(time_point deadline) const {
    using std::chrono::steady_clock;
    time_point notice = steady_clock::now() + std::chrono::seconds(5);
    // It sleeps first, so that a greeting that has come is read even past the deadline.
    for (;;) {
      co_await ctx_->sleep(std::chrono::milliseconds(100));
      if (steady_clock::now() >= deadline) co_return;
      if (steady_clock::now() < notice) continue;
      std::fprintf(stderr, "usbrdma: waiting for %s\n", host_.c_str());
      notice = time_point::max();
    }
  }

  /// The one word that a shell reads as `path`, in which only a leading `~/` means anything.
  static std::string shell_word(std::string_view path) {
    const bool at_home = path.starts_with("~/");
    std::string word = at_home ? "~/'" : "'";
    for (const char letter : path.substr(at_home ? 2 : 0)) {
      word += letter == '\'' ? "'\\''" : std::string(1, letter);
    }
    return word + '\'';
  }

  pid_t start(const standard_pipes& pipes, const sigset_t& mask) const {
    // The user's own options come first, and ssh takes the first value of each.
    const std::string script = "set -- " + options_->ssh + R"( -T -o ConnectTimeout=10 -- "$@"
        command -v "$1" >/dev/null && exec "$@"
        echo "this machine has no $1" >&2; exit 255)";
    const std::string remote =
        "exec " + shell_word(options_->tool) + ' ' + options_->command + ' ' + rank_flag;
    const pid_t parent = ::getpid();
    const pid_t child = checked(::fork(), "cannot start ssh");
    if (child != 0) return child;
    if (::prctl(PR_SET_PDEATHSIG, SIGTERM) == 0 && ::getppid() == parent &&
        ::dup2(pipes.input.out.get(), STDIN_FILENO) >= 0 &&
        ::dup2(pipes.output.in.get(), STDOUT_FILENO) >= 0 &&
        ::dup2(pipes.errors.in.get(), STDERR_FILENO) >= 0 &&
        std::signal(SIGPIPE, SIG_DFL) != SIG_ERR &&
        ::sigprocmask(SIG_SETMASK, &mask, nullptr) == 0) {
      ::execl("/bin/sh", "sh", "-c", script.c_str(), "sh", host_.c_str(), remote.c_str(), nullptr);
    }
    ::_exit(ssh_failed);
  }

  bool has_ended() {
    if (!ended_) ended_ = ::waitpid(process_, &outcome_, WNOHANG) != 0;
    return ended_;
  }

  std::string explain_end() {
    const int status = has_ended() && WIFEXITED(outcome_) ? WEXITSTATUS(outcome_) : ssh_failed;
    const std::string tool = "'" + printable(options_->tool) + "'";
    if (status == ssh_failed) return "ssh cannot reach " + host_ + ", or cannot log in there";
    if (status == 2) {
      return host_ + " has an older usbrdma, and this machine has " + std::string(own_version) +
             ". Install the same on both.";
    }
    if (status != 126 && status != 127) {
      return format("%s on %s ended with status %d, and did not answer as this version does",
                    tool.c_str(), host_.c_str(), status);
    }
    return host_ + " cannot run " + tool +
           ". Install it there in the PATH that ssh gives a command, or use --remote-tool.";
  }

  void show(std::string line) const {
    if (line.ends_with('\r')) line.pop_back();
    const char* clear_bar = ::isatty(STDERR_FILENO) == 1 ? "\r\033[K" : "";
    std::fprintf(stderr, "%s%s: %s\n", clear_bar, host_.c_str(), printable(line).c_str());
  }

  static constexpr int ssh_failed = 255;

  usbrdma::context* ctx_;
  const launch_options* options_;
  std::string host_;
  pipe_writer input_;
  pipe_reader output_;
  pipe_reader errors_;
  pid_t process_;
  int outcome_ = 0;
  bool ended_ = false;
};

}  // namespace cli::ssh
