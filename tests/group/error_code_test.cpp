#include <usbrdma/group/detail/bootstrap/message.hpp>
#include <usbrdma/group/detail/communicator.hpp>
#include <usbrdma/io/socket.hpp>

#include "group/ranks.hpp"

namespace {

/// Numbers that a peer may send as an error code, and what each must become.
std::vector<std::pair<int, ur::errc>> wire_error_codes() {
  return {{static_cast<int>(ur::errc::timed_out), ur::errc::timed_out},
          {static_cast<int>(ur::errc::source_changed), ur::errc::source_changed},
          {static_cast<int>(ur::errc::cancelled), ur::errc::peer_lost},
          {0, ur::errc::protocol_error},
          {200, ur::errc::protocol_error},
          {-1, ur::errc::protocol_error}};
}

}  // namespace

TEST_CASE("an error is encoded as the first release reads it") {
  using namespace std::string_literals;
  const auto encoded = [](const ur::error& failure) {
    return ur::detail::record_writer().put(failure).data();
  };
  CHECK(encoded({ur::errc::closed, "why"}) == "\1\3\0\0\0\3\0\0\0why"s);
  const std::string absent = encoded(ur::detail::system_failure(ENOENT, "open"));
  CHECK(absent.starts_with("\0\2\0\0\0"s));
  CHECK((ur::detail::record_reader(absent).get_error().code() ==
         std::errc::no_such_file_or_directory));
}

TEST_CASE("the error code in a message of the join is checked") {
  using ur::detail::bootstrap_message;
  for (const auto& [number, expected] : wire_error_codes()) {
    const ur::error failure =
        bootstrap_message{bootstrap_message::kind::abort, number, 0, "the text"}.failure();
    CHECK((failure.code() == expected));
    CHECK(std::string(failure.what()) == "the text");
  }
}

ASYNC_TEST("the error code in a group's failure notice is checked") {
  for (const auto& code : wire_error_codes()) {
    const std::vector<ur::join_options> options = test::rank_options(2);
    std::vector<ur::group> groups = co_await test::join_all(ctx, options);
    ur::channel collectives = ur::detail::in_space(groups[1].peer(0), 1);
    ur::detail::record_writer notice;
    notice.put(std::uint64_t{0}).put(std::uint8_t{1}).put(std::int32_t{1});
    notice.put(std::uint8_t{1}).put(code.first).put(std::string("the text"));
    co_await collectives.send(notice.data(), ur::detail::tag_for(ur::detail::traffic::notice));
    co_await test::fails(groups[0].barrier(), code.second);
  }
}

ASYNC_TEST("the error code in a refused handshake is checked") {
  ur::acceptor listening(ctx, "127.0.0.1:0");
  const std::string address = listening.address();
  for (const auto& code : wire_error_codes()) {
    if (code.first == 0) continue;  // Zero says that the record is no refusal.
    auto connecting = test::fails(ur::connect(ctx, address), code.second, "the peer refused");
    std::optional<ur::socket> caller;
    const auto refuse = [&]() -> ur::task<> {
      caller = co_await listening.accept();
      const std::array<int, 2> record{0, code.first};
      co_await caller->send(record);
    };
    co_await ur::when_all(std::move(connecting), refuse());
  }
}
