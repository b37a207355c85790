#include <usbrdma/io/socket.hpp>

#include "support/channels.hpp"

ASYNC_TEST("every port that is picked lies in USBRDMA_PORTS, and a full range is named") {
  const test::scoped_variable range("USBRDMA_PORTS", "17990-17993");
  const auto is_inside = [](const std::string& address) {
    const int port = ur::detail::parse_address(address).port;
    return port >= 17990 && port <= 17993;
  };
  const ur::acceptor taken(ctx, "127.0.7.2:17991");
  const ur::listener listening = ur::listen(ctx, "127.0.7.1:0,127.0.7.2:0");
  const ur::acceptor plain(ctx, "127.0.7.2:0");
  CHECK((is_inside(listening.addresses().at(1)) && is_inside(plain.address())));
  // The listener's spare port was the fourth.
  test::throws([&] { return ur::acceptor(ctx, "127.0.7.2:0"); }, ur::errc::limit_exceeded,
               "no port of USBRDMA_PORTS=17990-17993 is free");
  test::throws([&] { return ur::listen(ctx, "127.0.7.3:0,127.0.7.2:17991"); },
               ur::errc::address_in_use, "127.0.7.2:17991");
  co_return;
}

ASYNC_TEST("a malformed USBRDMA_PORTS is named") {
  for (const std::string bad :
       std::vector{"7472", "7479-7472", "0-9", "1-65536", "a-b", "1-2-3", "-5", "5-", "1:9"}) {
    const test::scoped_variable range("USBRDMA_PORTS", bad);
    const std::string words = "USBRDMA_PORTS is \"" + bad + "\": use FIRST-LAST";
    test::throws([&] { return ur::listen(ctx, "127.0.0.1:0"); }, ur::errc::invalid_argument, words);
  }
  co_return;
}
