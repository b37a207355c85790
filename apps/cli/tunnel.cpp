#include <sys/resource.h>

#include <cstdio>
#include <memory>
#include <string>

#include "../common/engine_options.hpp"
#include "commands.hpp"
#include "key_rule.hpp"
#include "tunnel/session.hpp"

namespace cli::tunnel {
namespace {

constexpr std::chrono::milliseconds retry_pause{250};

struct arguments {
  std::string serve;
  std::string to;
  std::string listen;
  std::string via;
  bool no_key = false;
};

void show(const std::string& line) {
  std::printf("%s\n", printable(line).c_str());
  std::fflush(stdout);
}

ur::task<> serve_caller(ur::context& ctx, frame_pool& pool, ur::channel peer, std::string target) {
  session connections(ctx, pool, peer);
  ur::result<> outcome = co_await ur::attempt(greet(peer, "tunnel"));
  if (outcome) outcome = co_await ur::attempt(connections.serve(std::move(target)));
  if (!outcome) remark(outcome.error().what());
}

ur::task<> serve(ur::context& ctx, const arguments& given, const ur::channel_options& options) {
  frame_pool pool(ctx);
  ur::listener door = ur::listen(ctx, given.serve, options);
  for (const std::string& address : door.addresses()) {
    show("serving " + given.to + " on " + address);
  }
  auto serve_all = [&](ur::scope& callers) -> ur::task<> {
    for (;;) {
      ur::channel peer = co_await door.accept();
      callers.spawn(serve_caller(ctx, pool, std::move(peer), given.to));
    }
  };
  co_await ur::with_scope(serve_all);
}

/// The listening end. It outlasts any number of channels.
class entrance {
 public:
  entrance(ur::context& ctx, const arguments& given, const ur::channel_options& options)
      : ctx_(&ctx), via_(given.via), options_(&options), door_(ctx, given.listen), pool_(ctx) {}

  ur::task<> run() {
    show("listening on " + door_.address());
    co_await ur::when_all(admit_clients(), keep_connected());
  }

 private:
  ur::task<> admit_clients() {
    for (;;) {
      ur::result<ur::socket> client = co_await ur::attempt(door_.accept());
      if (client) {
        reset_on_close(client.value(), true);
        co_await clients_.push_from(client.value());
      } else {
        complain_once(client.error());
        co_await ctx_->sleep(retry_pause);
      }
    }
  }

  ur::task<> keep_connected() {
    for (;;) {
      // A client has the benefit of one attempt that began after it came.
      std::size_t waiting = clients_.size();
      const ur::result<> outcome = co_await ur::attempt(use_one_channel(waiting));
      if (!has_connected_ && is_a_mistake(outcome.code())) outcome.value();
      complain_once(outcome.error());
      for (; waiting > 0; --waiting) static_cast<void>(clients_.try_pop());
      co_await ctx_->sleep(retry_pause);
    }
  }

  /// Ends only by throwing.
  ur::task<> use_one_channel(std::size_t& waiting) {
    ur::channel peer = co_await ur::connect(*ctx_, via_, *options_);
    co_await greet(peer, "tunnel");
    waiting = 0;
    has_connected_ = true;
    last_complaint_.clear();
    show("connected to " + peer.peer_id());
    session connections(*ctx_, pool_, peer);
    co_await connections.carry(clients_);
  }

  static bool is_a_mistake(std::error_code code) {
    return code == ur::errc::invalid_argument || code == ur::errc::authentication_failed ||
           code == ur::errc::version_mismatch;
  }

  void complain_once(const ur::error& failure) {
    if (failure.code() == ur::errc::cancelled) return;
    if (std::exchange(last_complaint_, failure.what()) == failure.what()) return;
    remark(last_complaint_ + " (trying again)");
  }

  ur::context* ctx_;
  std::string via_;
  const ur::channel_options* options_;
  ur::acceptor door_;
  frame_pool pool_;
  ur::task_queue<ur::socket> clients_{1024};
  bool has_connected_ = false;
  std::string last_complaint_;
};

/// Each connection takes a descriptor, and the usual soft limit is 1024.
void allow_many_descriptors() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  if (::setrlimit(RLIMIT_NOFILE, &limit) != 0) remark("cannot raise the limit on open files");
}

void run(const arguments& given) {
  const bool serves = !given.serve.empty();
  if (!serves && given.listen.empty()) {
    throw CLI::ValidationError("give --serve with --to, or --listen with --via");
  }
  const ur::channel_options options = engine_options(given.no_key);
  if (!is_loopback(serves ? given.serve : given.listen)) {
    require_key(options, given.no_key);
    if (!serves) remark("no key guards --listen: whoever reaches it reaches the service");
  }
  allow_many_descriptors();
  ur::context ctx;
  if (serves) return ctx.run(serve(ctx, given, options));
  entrance way_in(ctx, given, options);
  ctx.run(way_in.run());
}

/// The target is not dialled until a client comes, which is too late to hear of a slip.
std::string check_target(const std::string& address) {
  return port_of(address).value_or(0) != 0 ? "" : "'" + address + "' is not HOST:PORT";
}

constexpr const char* more_help = R"(Example:
  worker$ usbrdma tunnel --serve 0.0.0.0:7490 --to 127.0.0.1:50052
  head$   usbrdma tunnel --listen 127.0.0.1:50052 --via worker:7490)";

}  // namespace
}  // namespace cli::tunnel

void cli::add_tunnel_command(CLI::App& app) {
  const auto given = std::make_shared<tunnel::arguments>();
  CLI::App& command = *app.add_subcommand("tunnel", "Carry any TCP service over the channel");
  command.footer(tunnel::more_help);
  command.callback([given] { tunnel::run(*given); });

  const auto address = [&](const char* name, std::string& value, const char* meaning) {
    return command.add_option(name, value, meaning)->type_name("HOST:PORT")->check(address_list());
  };
  CLI::Option* serve = address("--serve", given->serve, "Beside the service: take tunnels here");
  CLI::Option* to = address("--to", given->to, "The service");
  CLI::Option* listen = address("--listen", given->listen, "Beside the clients: take them here");
  CLI::Option* via = address("--via", given->via, "The other end's --serve");
  serve->excludes(listen)->needs(to);
  to->needs(serve)->check(CLI::Validator(tunnel::check_target, ""));
  listen->needs(via);
  via->needs(listen);
  add_no_key_flag(command, given->no_key);
}
