// Rank 0's side of `--to`: starts ssh for each host, and carries the rounds of `join`.

#include <arpa/inet.h>
#include <sys/signalfd.h>

#include <climits>
#include <cstdlib>
#include <deque>

#include <usbrdma/auth/memory_key.hpp>
#include <usbrdma/core/scope.hpp>
#include <usbrdma/core/when.hpp>
#include <usbrdma/io/addresses.hpp>

#include "session.hpp"

namespace cli::ssh {
namespace {

/// Holds back the signals that ask the process to stop. One that has come takes effect when this
/// object goes.
class deferred_signals {
 public:
  deferred_signals() {
    sigset_t held;
    sigemptyset(&held);
    for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
      struct sigaction inherited{};
      checked(::sigaction(number, nullptr, &inherited), "sigaction");
      if (inherited.sa_handler != SIG_IGN) sigaddset(&held, number);  // As nohup asks.
    }
    pending_ = owned_descriptor(checked(::signalfd(-1, &held, SFD_CLOEXEC), "signalfd"));
    checked(::sigprocmask(SIG_BLOCK, &held, &original_mask_), "sigprocmask");
  }

  deferred_signals(const deferred_signals&) = delete;
  deferred_signals& operator=(const deferred_signals&) = delete;
  ~deferred_signals() { restore(); }

  void restore() const { ::sigprocmask(SIG_SETMASK, &original_mask_, nullptr); }

  /// Readable once one has come.
  int descriptor() const { return pending_.get(); }
  const sigset_t& original_mask() const { return original_mask_; }

 private:
  sigset_t original_mask_{};
  owned_descriptor pending_;
};

std::string own_addresses_as_text() {
  std::string all = " ";
  for (const usbrdma::local_address& each : usbrdma::local_addresses()) {
    std::array<char, INET6_ADDRSTRLEN> text{};
    const int family = each.host.size() == 4 ? AF_INET : AF_INET6;
    if (::inet_ntop(family, each.host.data(), text.data(), text.size()) == nullptr) continue;
    all.append(text.data()).append(" ");
  }
  return all;
}

/// The limit of `join`, which reports a malformed value when its turn comes.
std::chrono::milliseconds join_timeout() {
  const char* text = std::getenv("USBRDMA_JOIN_TIMEOUT_MS");
  const std::size_t count = to_count(text == nullptr ? "" : text).value_or(0);
  if (count == 0) return std::chrono::minutes(2);
  return std::chrono::milliseconds(std::min<std::size_t>(count, INT_MAX));
}

class remote_ranks {
 public:
  remote_ranks(usbrdma::context& ctx, const launch_options& options, const sigset_t& mask)
      : ctx_(&ctx), options_(&options), mask_(mask) {}

  usbrdma::task<> run(const first_rank& local) {
    return usbrdma::with_scope(
        [this, &local](usbrdma::scope& relays) { return run_beside(relays, local); });
  }

  /// Gives the ranks a moment to end. An ssh whose cable was pulled would never learn that they
  /// have.
  usbrdma::task<> await_ends() {
    std::vector<usbrdma::task<>> ends;
    for (session& each : sessions_) ends.push_back(each.await_end(std::chrono::seconds(2)));
    return usbrdma::when_all(std::move(ends));
  }

  /// `text`, and the host of each rank that it speaks of.
  std::string with_hosts(const std::string& text) const {
    std::string hosts;
    for (std::size_t rank = 1; rank <= sessions_.size(); ++rank) {
      for (const char* after : {":", " "}) {
        if (text.find(format("rank %zu%s", rank, after)) == std::string::npos) continue;
        hosts += format("\n  rank %zu is %s", rank, sessions_[rank - 1].host().c_str());
        break;
      }
    }
    return text + hosts;
  }

 private:
  usbrdma::task<> run_beside(usbrdma::scope& relays, const first_rank& local) {
    co_await start_all(relays);
    const std::string key = usbrdma::auth::make_key_text();
    co_await send_requests(key);
    usbrdma::join_options joining;
    joining.rank = 0;
    joining.size = static_cast<int>(sessions_.size()) + 1;
    joining.channel.authenticator = usbrdma::auth::key_from_text(key);
    joining.exchange = [this](std::string own) { return all_gather(std::move(own)); };
    co_await local(*ctx_, joining);
    relays.request_stop();
  }

  usbrdma::task<> start_all(usbrdma::scope& relays) {
    // With a terminal ssh may ask questions, and two at once would get each other's answers.
    const bool in_turn = owned_descriptor(::open("/dev/tty", O_RDONLY | O_CLOEXEC)).get() >= 0;
    // Someone at a terminal may take any time to answer, and can give up.
    const session::time_point deadline =
        in_turn ? session::time_point::max() : std::chrono::steady_clock::now() + join_timeout();
    std::string problems;
    std::size_t greeted = 0;
    for (const destination& each : options_->to) {
      session& started = sessions_.emplace_back(*ctx_, *options_, each.host, mask_);
      relays.spawn(started.relay_errors());
      if (!in_turn && sessions_.size() < options_->to.size()) continue;
      while (greeted < sessions_.size()) {
        const std::optional<std::string> problem =
            co_await sessions_[greeted++].await_greeting(deadline);
        if (problem) problems += (problems.empty() ? "" : "\nusbrdma: ") + *problem;
      }
    }
    if (!problems.empty()) throw std::runtime_error(problems);
  }

  usbrdma::task<> send_requests(std::string key) {
    start_request request{std::move(key), 0, sessions_.size() + 1, own_addresses_as_text(), {}};
    for (const char* name : inherited_variables) {
      const char* value = std::getenv(name);
      request.variables.emplace_back(value == nullptr ? "" : value);
    }
    for (session& each : sessions_) {
      const message& arguments = options_->to[request.rank++].arguments;
      const message fields = request.encode();
      co_await each.send(fields);
      co_await each.send(arguments);
    }
  }

  usbrdma::task<message> all_gather(std::string own) {
    std::vector<usbrdma::task<std::string>> arrivals;
    for (session& each : sessions_) arrivals.push_back(each.receive());
    message all = co_await usbrdma::when_all(std::move(arrivals));
    all.insert(all.begin(), std::move(own));
    for (session& each : sessions_) co_await each.send(all);
    co_return all;
  }

  usbrdma::context* ctx_;
  const launch_options* options_;
  sigset_t mask_;
  std::deque<session> sessions_;
};

/// Returns the failure, if any, once every ssh has ended.
std::exception_ptr run_ranks(usbrdma::context& ctx, const launch_options& options,
                             const first_rank& local, const deferred_signals& stop) {
  remote_ranks others(ctx, options, stop.original_mask());
  std::exception_ptr failure;
  try {
    ctx.run(usbrdma::when_any(others.run(local), ctx.readable(stop.descriptor())));
  } catch (const usbrdma::error& cause) {
    failure = std::make_exception_ptr(std::runtime_error(others.with_hosts(cause.what())));
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  ctx.run(others.await_ends());
  return failure;
}

}  // namespace

void run(const launch_options& options, const first_rank& local) {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
  const deferred_signals stop;  // Before the context, whose threads inherit the mask.
  usbrdma::context ctx;
  const std::exception_ptr failure = run_ranks(ctx, options, local, stop);
  stop.restore();  // The context's end may block.
  if (failure) std::rethrow_exception(failure);
}

}  // namespace cli::ssh
