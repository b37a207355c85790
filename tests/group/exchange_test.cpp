// Joining through `join_options::exchange`.

#include <deque>

#include "group/ranks.hpp"

namespace {

/// An all-gather between ranks in one context.
class board {
 public:
  explicit board(int size) : calls_(static_cast<std::size_t>(size)) {}

  std::vector<ur::join_options> options() {
    std::vector<ur::join_options> all(calls_.size());
    for (std::size_t rank = 0; rank < all.size(); ++rank) {
      all[rank].rank = static_cast<int>(rank);
      all[rank].size = static_cast<int>(all.size());
      all[rank].exchange = [this, rank](std::string own) { return gather(rank, std::move(own)); };
    }
    return all;
  }

  std::function<void(std::vector<std::string>&)> tamper = [](std::vector<std::string>&) {};

 private:
  ur::task<std::vector<std::string>> gather(std::size_t rank, std::string own) {
    const std::size_t round = calls_[rank]++;
    if (round == rounds_.size()) rounds_.emplace_back(calls_.size());
    rounds_[round][rank] = std::move(own);
    while (std::ranges::min(calls_) <= round) co_await ur::detail::sleep(1ms);
    std::vector<std::string> messages = rounds_[round];
    tamper(messages);
    co_return messages;
  }

  std::vector<std::size_t> calls_;
  std::deque<std::vector<std::string>> rounds_;
};

}  // namespace

ASYNC_TEST("ranks join through their own exchange, with no coordinator") {
  board meeting(3);
  const std::vector<ur::join_options> options = meeting.options();
  std::vector<ur::group> groups = co_await test::join_all(ctx, options);
  CHECK(groups[2].rank() == 2);
  auto body = [](ur::group& world) { return test::check_collectives(world, 50'000); };
  co_await test::on_each(groups, body);
}

ASYNC_TEST("an exchange that mixes up or drops messages is named") {
  board swapping(2);
  swapping.tamper = [](std::vector<std::string>& all) { std::swap(all[0], all[1]); };
  std::vector<ur::join_options> options = swapping.options();
  co_await test::fails(test::join_all(ctx, options), ur::errc::invalid_argument,
                       "the message of rank 1 of 2 as that of rank 0");
  board dropping(2);
  dropping.tamper = [](std::vector<std::string>& all) { all.pop_back(); };
  options = dropping.options();
  co_await test::fails(test::join_all(ctx, options), ur::errc::invalid_argument,
                       "1 messages for 2 ranks");
}

ASYNC_TEST("an exchange has join's time limit, and carries a rank's failure to the others") {
  board lonely(2);
  std::vector<ur::join_options> options = lonely.options();
  options[0].timeout = 50ms;
  co_await test::fails(ur::join(ctx, options[0]), ur::errc::timed_out, "not every rank arrived");

  board meeting(2);
  options = meeting.options();
  options[1].channel.lanes = "pigeon";
  const auto wrong = ur::errc::invalid_argument;
  co_await ur::when_all(test::fails(ur::join(ctx, options[0]), wrong, "join: rank 1"),
                        test::fails(ur::join(ctx, options[1]), wrong, "pigeon"));
}
