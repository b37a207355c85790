#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <memory>
#include <string>
#include <vector>

#include "bench/client.hpp"
#include "bench/report.hpp"
#include "bench/server.hpp"
#include "commands.hpp"
#include "options.hpp"

namespace cli::bench {
namespace {

struct arguments {
  std::string listen;
  bool once = false;
  std::uint64_t max_memory = half_of_the_memory();

  std::string peer;
  std::string op = "send";
  std::uint64_t size = 0;   // Zero until it is given.
  std::uint32_t depth = 0;  // Likewise.
  double length = 5;
  bool verify_all = false;
  bool json = false;
};

plan make_plan(const arguments& given) {
  constexpr std::uint64_t mebibyte = 1 << 20;
  plan work;
  work.op = static_cast<operation>(std::ranges::find(operation_names, given.op) -
                                   operation_names.begin());
  work.verify_all = given.verify_all ? 1 : 0;

  const bool small = work.op == operation::pingpong || work.op == operation::rate;
  work.size = small ? 64 : 4 * mebibyte;
  if (given.size != 0) work.size = given.size;

  // Enough in flight that the lanes stay full while one operation is checked and the next starts.
  work.depth = std::clamp<std::uint64_t>(16 * mebibyte / work.size, 2, 64);
  if (work.op == operation::pingpong) work.depth = 1;
  if (given.depth != 0) work.depth = given.depth;

  if (!fits_in(work, given.max_memory)) {
    throw CLI::ValidationError(format("%u buffers of %s exceed --max-memory, which is %s",
                                      work.depth, format_size(work.size).c_str(),
                                      format_size(given.max_memory).c_str()));
  }
  return work;
}

ur::task<> show_lanes(ur::context& ctx, ur::channel& peer) {
  live_text screen;
  for (;;) {
    const std::vector<ur::lane_info> before = peer.lanes();
    const steady::time_point start = steady::now();
    co_await ctx.sleep(std::chrono::milliseconds(250));
    screen.show(lane_table(since(before, peer.lanes()), steady::now() - start));
  }
}

ur::task<outcome> measure(ur::context& ctx, ur::channel& peer, plan work, seconds length) {
  client traffic(ctx, peer, work);
  co_await traffic.agree();
  // The warm-up faults the buffers in, and lets lanes join and learn their rates.
  co_await traffic.run_phase(std::min(length / 4, seconds(0.5)));
  const std::vector<ur::lane_info> before = peer.lanes();
  measurement timed = co_await traffic.run_phase(length);
  outcome result{work, peer.peer_id(), std::move(timed), since(before, peer.lanes())};
  co_return result;
}

ur::task<> call(ur::context& ctx, const arguments& given) {
  const plan work = make_plan(given);
  const ur::channel_options options = channel_options();
  ur::channel peer = co_await ur::connect(ctx, given.peer, options);
  auto watched = [&](ur::scope& display) -> ur::task<outcome> {
    if (::isatty(STDERR_FILENO) != 0) display.spawn(show_lanes(ctx, peer));
    outcome result = co_await measure(ctx, peer, work, seconds(given.length));
    display.request_stop();
    co_return result;
  };
  const outcome result = co_await ur::with_scope(watched);
  co_await peer.close();
  std::fputs((given.json ? as_json(result) : as_text(result)).c_str(), stdout);
}

ur::task<> listen(ur::context& ctx, const arguments& given) {
  ur::listener listener = ur::listen(ctx, given.listen, channel_options());
  std::string addresses;
  for (const std::string& address : listener.addresses()) {
    addresses += (addresses.empty() ? "" : ",") + address;
  }
  std::printf("listening on %s\n", addresses.c_str());
  std::fflush(stdout);

  server service(ctx, given.max_memory);
  if (given.once) {
    co_await service.serve_one(listener);
  } else {
    co_await service.serve_all(listener);
  }
}

void run(const arguments& given) {
  if (given.listen.empty() && given.peer.empty()) {
    throw CLI::ValidationError("give HOST:PORT to measure, or --listen ADDRESS to be measured");
  }
  constexpr double week = 7 * 24 * 3600;
  const bool sensible = given.length > 0 && given.length <= week;  // Not so for a NaN.
  if (!sensible) throw CLI::ValidationError("--seconds must be above zero, and at most a week");
  ur::context ctx;
  ctx.run(given.listen.empty() ? call(ctx, given) : listen(ctx, given));
}

constexpr const char* more_help = R"(Operations:
  send, write, read  Throughput of messages, or of one-sided writes or reads
  pingpong           Latency: half the round trip of one message at a time
  rate               Small messages a second, from many senders on one channel

Example:
  box-b$ usbrdma bench --listen 0.0.0.0:7471
  box-a$ usbrdma bench box-b:7471 --op write --size 64MiB)";

}  // namespace
}  // namespace cli::bench

void cli::add_bench_command(CLI::App& app) {
  auto given = std::make_shared<bench::arguments>();
  CLI::App* command = app.add_subcommand("bench", "Measure the channel between two machines");
  command->footer(bench::more_help);
  command->callback([given] { bench::run(*given); });

  CLI::Option* listen =
      command->add_option("--listen", given->listen, "Wait for callers at HOST:PORT")
          ->check(address_list())
          ->type_name("ADDRESS");
  command->add_flag("--once", given->once, "With --listen: exit after the first caller")
      ->needs(listen);
  command->add_option("--max-memory", given->max_memory, "For buffers (default: half the memory)")
      ->transform(parsed_by(parse_size))
      ->type_name("SIZE");

  const std::vector<std::string> names(bench::operation_names.begin(),
                                       bench::operation_names.end());
  const CLI::Validator not_zero(
      [](const std::string& bytes) { return bytes == "0" ? "it must be at least one byte" : ""; },
      "");
  for (CLI::Option* for_callers : {
           command->add_option("HOST:PORT", given->peer, "The listener to measure against")
               ->check(address_list())
               ->type_name(""),
           command->add_option("--op", given->op, "What to measure (default: send)")
               ->check(CLI::IsMember(names).description(""))
               ->type_name("OPERATION"),
           command->add_option("--size", given->size, "Default: 4MiB, or 64 for pingpong and rate")
               ->transform(parsed_by(parse_size))
               ->check(not_zero)
               ->type_name("SIZE"),
           command->add_option("--depth", given->depth, "Operations in flight (default: by size)")
               ->check(CLI::Range(1U, bench::deepest).description(""))
               ->type_name("N"),
           command->add_option("--seconds", given->length, "How long to measure (default: 5)")
               ->type_name("S"),
           command->add_flag("--verify-all", given->verify_all,
                             "Check every byte, and not a sample of each message"),
           command->add_flag("--json", given->json, "Print the result as JSON"),
       }) {
    for_callers->excludes(listen)->group("Caller's options");
  }
}
