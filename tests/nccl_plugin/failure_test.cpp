// Connections that close, peers that go, and calls that are refused.

#include "scenes.hpp"

namespace {

using nccl::status;
using test::demand;
using test::large;
using test::on_one_machine;
using test::set_variable;
using test::small;
using test::stall;

}  // namespace

TEST_CASE("after the receiver has closed, a send is accepted and its test fails") {
  on_one_machine([](const test::rank& me, const nccl::host& net) {
    test::mesh mesh(net, &me, {large});
    mesh.in[0].close();
    const auto send = [&] {
      mesh.out[0].start(large);
      mesh.out[0].finish();
    };
    test::refuses(send, status::remote_error, "has closed the connection");
    mesh.out[0].start(10);
    me.barrier();
  });
}

TEST_CASE("closing with requests in flight fails the far end of that connection alone") {
  on_one_machine([](const test::rank& me, const nccl::host& net) {
    test::mesh mesh(net, &me, {large, large, large});
    for (const std::size_t i : {0, 1}) {
      const bool closes_sender = i == 0;
      test::comm& end = me.number == 0 ? mesh.out[i] : mesh.in[i];
      if ((me.number == 0) == closes_sender) {
        test::poll([&] { return end.advance_to(40); });
        end.advance_to(1000);
        end.close();
      } else {
        test::refuses([&] { test::poll([&] { return end.advance_to(1000); }); },
                      status::remote_error, "has closed the connection");
      }
      me.barrier();
    }
    mesh.exchange(40, 2);
    me.barrier();
  });
}

TEST_CASE("a later message never takes the place of one that was cancelled") {
  on_one_machine([](const test::rank& me, const nccl::host& net) {
    test::mesh mesh(net, &me, {large});
    mesh.out[0].start(large);
    mesh.out[0].start(10);
    test::poll([&] { return mesh.out[0].is_last_done(); });
    mesh.out[0].close();
    me.barrier();
    const auto receive = [&] {
      mesh.in[0].start(large);
      mesh.in[0].finish();
    };
    test::refuses(receive, status::remote_error, "has closed the connection");
    me.barrier();
  });
}

TEST_CASE("closing a connection frees the room that its unread messages took") {
  on_one_machine([](const test::rank& me, const nccl::host& net) {
    test::mesh mesh(net, &me, {small, small});
    stall(mesh.out[0]);
    me.barrier();
    mesh.in[0].close();
    // A small send that finds room completes without a receive. The room comes back in a while.
    bool completed = false;
    for (std::size_t tries = 0; tries < nccl::max_requests && !completed; ++tries) {
      mesh.out[1].start(small);
      std::this_thread::sleep_for(20ms * (tries + 1));
      completed = mesh.out[1].is_last_done();
    }
    demand(completed);
    me.barrier();
  });
}

TEST_CASE("a peer that dies is a remote error that names it, and its finished sends arrive") {
  on_one_machine([](const test::rank& me, const nccl::host& net) {
    test::mesh mesh(net, &me, {1000, large});
    const std::string name = "/" + std::to_string(me.swap(::getpid())) + " (";
    if (me.number == 1) {
      me.barrier();
      for (int i = 0; i < 20; ++i) mesh.out[0].start(1000);
      mesh.out[0].finish();
      std::exit(0);
    }
    test::refuses(
        [&] {
          mesh.in[1].start(large);
          me.barrier();
          mesh.in[1].finish();
        },
        status::remote_error, name);
    for (int i = 0; i < 20; ++i) mesh.in[0].start(1000);
    mesh.in[0].finish();
    const auto send = [&] { test::poll([&] { return mesh.out[1].advance_to(1); }); };
    test::refuses(send, status::remote_error, name);
  });
}

TEST_CASE("small sends to a peer that is cut off end in a remote error") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up open");
  test::on_two_ranks([&](const test::rank& me) {
    bed.enter(me.number);
    set_variable("USBRDMA_PEER_TIMEOUT_MS", "3000");
    const nccl::host net(PLUGIN, 11);
    test::mesh mesh(net, &me, {1000});
    me.barrier();
    if (me.number == 0) bed("mute 0");
    me.barrier();
    const auto send = [&] { test::poll([&] { return mesh.out[0].advance_to(1'000'000); }); };
    test::refuses(send, status::remote_error, "nothing was heard");
    me.barrier();
  });
}

TEST_CASE("exit waits for small sends, also after a close has given up on the peer") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up open");
  test::on_two_ranks([&](const test::rank& me) {
    bed.enter(me.number);
    const nccl::host net(PLUGIN, 11);
    test::mesh mesh(net, &me, {1000, 1000});
    me.barrier();
    if (me.number == 0) {
      bed("mute 0");
      for (test::comm& sender : mesh.out) {
        sender.start(1000);
        sender.finish();
      }
      mesh.out[0].close();
      demand(nccl::host::log().find("may not have arrived") != std::string::npos);
      me.barrier();
      std::exit(0);
    }
    me.barrier();
    bed("plug 0");
    mesh.in[1].start(1000);
    mesh.in[1].finish();
  });
}

TEST_CASE("a bad handle fails that connection alone") {
  on_one_machine([](const test::rank& me, const nccl::host& net) {
    test::mesh mesh(net, &me, {1000});
    nccl::handle_bytes stale{};
    net.close_listen(net.listen(stale));
    stale = me.swap(stale);
    const auto refused = [&](nccl::handle_bytes handle, status code, const char* words) {
      test::refuses([&] { test::poll([&] { return net.try_connect(handle); }); }, code, words);
    };
    refused(stale, status::remote_error, "has closed that listener");
    refused({}, status::invalid_argument, "NCCL_NET=usbrdma on every rank");
    for (std::size_t at = 0; at < stale.size(); ++at) {
      nccl::handle_bytes damaged = stale;
      damaged.at(at) ^= std::byte{0x10};
      refused(damaged, status::invalid_argument,
              at < 7    ? "not this plugin's"
              : at == 7 ? "version 18"
                        : "corrupt");
    }
    mesh.exchange(10);
    me.barrier();
  });
}

TEST_CASE("a message larger than the posted buffer fails that connection alone") {
  on_one_machine([](const test::rank& me, const nccl::host& net) {
    const std::size_t scale = me.number == 0 ? 2 : 1;
    test::mesh mesh(net, &me, {scale * 100, scale * 100'000, large});
    for (const auto& [i, length] : {std::pair(0, 101), std::pair(1, 100'001)}) {
      if (me.number == 0) {
        mesh.out[i].start(length);
        mesh.out[i].finish();
      } else {
        const auto receive = [&end = mesh.in[i]] {
          end.start(0);
          end.finish();
        };
        test::refuses(receive, status::invalid_usage, "has " + std::to_string(length));
      }
    }
    constexpr int gpu_memory = 2;
    test::refuses([&] { net.reg_mr(mesh.in[2].get(), {}, gpu_memory); }, status::invalid_argument,
                  "host memory only");
    mesh.exchange(10, 2);
    me.barrier();
  });
}
