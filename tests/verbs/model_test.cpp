// The model must notice what it claims to notice, or every other test here proves less.

#include <thread>

#include <usbrdma/verbs/detail/driver.hpp>

#include "verbs/rig.hpp"

void model::report(const std::string& fault) { FAIL_CHECK(fault); }

namespace {

/// Two connected queue pairs, driven with no loop, over which a test may do wrong.
struct bare_pair {
  explicit bare_pair(model::fabric& fabric) : near(open(fabric, 0)), far(open(fabric, 1)) {
    near->connect(far->local(far->facts().gids[0]), near->facts().gids[0]);
    far->connect(near->local(near->facts().gids[0]), far->facts().gids[0]);
  }

  ur::detail::shared_connection open(model::fabric& fabric, int host) {
    const auto domain = std::make_shared<ur::detail::verbs_domain>(
        ur::detail::loop_of(idle), fabric.devices_of(host).at(0), 1, ur::detail::verbs_settings());
    const ur::verbs::queue_pair_options options{.send_depth = 2, .receive_depth = 2};
    return std::make_shared<ur::detail::verbs_connection>(domain, domain->describe(), options);
  }

  ibv_send_wr request(ibv_wr_opcode opcode = IBV_WR_SEND) {
    return ur::detail::send_request(opcode, 1, source_sge, target_sge.addr, target.remote_key());
  }

  int post(ibv_send_wr request) { return near->post(std::span(&request, 1)); }

  int post_receive(int sges = 1) {
    ibv_recv_wr request = ur::detail::receive_request(2, target_sge);
    request.num_sge = sges;
    return far->post(std::span(&request, 1));
  }

  ur::context idle;
  ur::detail::shared_connection near;
  ur::detail::shared_connection far;
  ur::detail::pinned_buffer& source = near->add_buffer(64);
  ur::detail::pinned_buffer& target =
      far->add_buffer(64, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE);
  ibv_sge source_sge = ur::detail::sge_of(source.memory(), source.local_key());
  ibv_sge target_sge = ur::detail::sge_of(target.memory(), target.local_key());
};

template <class Misdeed>
void check_breach(const char* words, Misdeed misdeed) {
  INFO(std::string(words));
  model::fabric fabric{model::cable_plan()};
  {
    bare_pair pair(fabric);
    misdeed(pair, fabric);
  }
  const std::vector<std::string> breaches = fabric.take_breaches();
  REQUIRE(breaches.size() == 1);
  CHECK(breaches[0].find(words) != std::string::npos);
}

}  // namespace

TEST_CASE("the model reports each request that the driver cannot take") {
  check_breach("inline", [](bare_pair& pair, model::fabric&) {
    ibv_send_wr request = pair.request();
    request.send_flags |= IBV_SEND_INLINE;
    CHECK(pair.post(request) == EOPNOTSUPP);
  });
  check_breach("unsignalled", [](bare_pair& pair, model::fabric&) {
    ibv_send_wr request = pair.request();
    request.send_flags = 0;
    pair.post(request);
  });
  check_breach("lacks", [](bare_pair& pair, model::fabric&) {
    CHECK(pair.post(pair.request(IBV_WR_ATOMIC_FETCH_AND_ADD)) == EOPNOTSUPP);
  });
  check_breach("empty WRITE", [](bare_pair& pair, model::fabric&) {
    pair.source_sge.length = 0;
    pair.post(pair.request(IBV_WR_RDMA_WRITE));
  });
  check_breach("outside its registration", [](bare_pair& pair, model::fabric&) {
    ++pair.source_sge.addr;
    CHECK(pair.post(pair.request()) == EFAULT);
  });
  check_breach("several pieces",
               [](bare_pair& pair, model::fabric&) { CHECK(pair.post_receive(2) == EINVAL); });
}

TEST_CASE("the model reports each broken rule of flow and ownership") {
  check_breach("no receive posted",
               [](bare_pair& pair, model::fabric&) { pair.post(pair.request()); });
  check_breach("may not reach",
               [](bare_pair& pair, model::fabric&) { pair.post(pair.request(IBV_WR_RDMA_READ)); });
  check_breach("overfilled", [](bare_pair& pair, model::fabric& fabric) {
    fabric.mute(0);
    for (const int expected : {0, 0, ENOMEM}) CHECK(pair.post(pair.request()) == expected);
  });
  check_breach("overflowed", [](bare_pair& pair, model::fabric&) {
    for (int i = 0; i < 5; ++i) CHECK(pair.post(pair.request(IBV_WR_RDMA_WRITE)) == 0);
    std::array<ibv_wc, 1> entry{};
    CHECK(pair.near->poll(entry) < 0);
  });
  check_breach("after a post had failed", [](bare_pair& pair, model::fabric& fabric) {
    fabric.pull(0);
    CHECK(pair.post(pair.request()) == ENOTCONN);
    pair.post(pair.request());
  });
  check_breach("buffer changed", [](bare_pair& pair, model::fabric&) {
    pair.post(pair.request(IBV_WR_RDMA_WRITE));
    pair.source.memory()[0] = std::byte{1};
  });
  check_breach("under a posted request", [](bare_pair& pair, model::fabric&) {
    const ur::detail::pinned_buffer brief(pair.far->domain().device(), 64);
    pair.target_sge = ur::detail::sge_of(brief.memory(), brief.local_key());
    pair.post_receive();
  });
  check_breach("removed device", [](bare_pair&, model::fabric& fabric) {
    fabric.remove(0);
    fabric.plug(0);
  });
}

TEST_CASE("on the model a pulled cable leaves a receive pending until the error state") {
  model::fabric fabric{model::cable_plan()};
  bare_pair pair(fabric);
  REQUIRE(pair.post_receive() == 0);
  fabric.pull(0);
  std::array<ibv_wc, 1> entry{};
  CHECK(pair.far->poll(entry) == 0);
  pair.far->halt();
  REQUIRE(pair.far->poll(entry) == 1);
  CHECK(entry[0].status == IBV_WC_WR_FLUSH_ERR);
  CHECK(pair.post_receive() == EINVAL);
}

TEST_CASE("on the model a held write lands after its sender has gone") {
  model::fabric fabric{model::cable_plan()};
  bare_pair pair(fabric);
  pair.source.memory()[0] = std::byte{7};
  fabric.hold(0);
  REQUIRE(pair.post(pair.request(IBV_WR_RDMA_WRITE)) == 0);
  pair.near->destroy();
  CHECK(pair.target.memory()[0] == std::byte{0});
  fabric.plug(0);
  CHECK(pair.target.memory()[0] == std::byte{7});
}

TEST_CASE("on the model every USB4 frame walks its registration from the start") {
  model::fabric fabric{model::cable_plan()};
  bare_pair pair(fabric);
  const ur::detail::pinned_buffer& large = pair.near->add_buffer(1 << 20);
  REQUIRE(pair.post(pair.request(IBV_WR_RDMA_WRITE)) == 0);
  CHECK(fabric.calls(0).page_steps == 1);
  pair.source_sge = ur::detail::sge_of(large.memory().last(64), large.local_key());
  REQUIRE(pair.post(pair.request(IBV_WR_RDMA_WRITE)) == 0);
  CHECK(fabric.calls(0).page_steps == 1 + 256);
  CHECK(fabric.calls(1).page_steps == 2);
}

TEST_CASE("on the model a rail that has leaked its credits is wedged until it is replugged") {
  model::fabric fabric{model::cable_plan()};
  std::array<ibv_wc, 2> done{};
  {
    bare_pair pair(fabric);
    const ur::detail::pinned_buffer& large = pair.near->add_buffer(4 << 20);
    pair.source_sge = ur::detail::sge_of(large.memory(), large.local_key());
    fabric.mute(0);
    REQUIRE(pair.post(pair.request()) == 0);
  }
  fabric.plug(0);
  CHECK(fabric.rail_credits(0, 0) == std::vector{0});
  {
    // A WRITE waits for ever, but the time limit of a READ includes its wait.
    bare_pair pair(fabric);
    REQUIRE(pair.post(pair.request(IBV_WR_RDMA_WRITE)) == 0);
    std::this_thread::sleep_for(600ms);
    CHECK(pair.near->poll(done) == 0);
    REQUIRE(pair.post(pair.request(IBV_WR_RDMA_READ)) == 0);
    for (int i = 0; i < 3000 && pair.near->poll(done) == 0; ++i) std::this_thread::sleep_for(10ms);
    CHECK(done[1].status == IBV_WC_WR_FLUSH_ERR);
  }
  fabric.pull(0);
  fabric.plug(0);
  CHECK(fabric.rail_credits(0, 0) == std::vector{768});
}
