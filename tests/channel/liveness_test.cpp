#include <future>
#include <thread>

#include "channel/faults.hpp"
#include "channel/wiring.hpp"

namespace {

/// A channel with a thread for each end. One end computes until `finish`, and the other waits for
/// its message.
class computing_pair {
 public:
  enum class side : std::uint8_t { connecting, accepting };

  /// With a `bed`, the accepting end is on its host 1, at `far`, and the connecting end on host 0.
  computing_pair(side computes, const test::meeting& place, const test::hosts* bed = nullptr,
                 const std::string& far = "10.88.0.2") {
    std::future<std::string> bound = listening_.get_future();
    accepting_ = start(computes == side::accepting, bed, 1, [this, place](ur::context& ctx) {
      ur::listener listener = ur::listen(ctx, place.address, place.server);
      listening_.set_value(listener.addresses().front());
      return ctx.run(listener.accept());
    });
    address = bound.get();
    if (bed != nullptr) address = far + address.substr(address.rfind(':'));
    connecting_ = start(computes == side::connecting, bed, 0, [this, place](ur::context& ctx) {
      return ctx.run(ur::connect(ctx, address, place.client));
    });
    CHECK(test::becomes_true([this] { return ready_ == 2; }));
  }

  /// Lets the computing end go on, and checks that the channel has lasted.
  void finish() {
    done_.set_value();
    const std::string failures = accepting_.get() + connecting_.get();
    CHECK_MESSAGE(failures.empty(), failures);
  }

  std::string address;

 private:
  template <class Open>
  std::future<std::string> start(bool computes, const test::hosts* bed, int host, Open open) {
    return std::async(std::launch::async, [=, this]() -> std::string {
      if (bed != nullptr) bed->enter(host);
      ur::context ctx;
      try {
        ur::channel peer = open(ctx);
        ctx.run(ur::with_timeout(use(ctx, peer, computes), 100s));
        return "";
      } catch (const ur::error& failure) {
        return failure.what();
      }
    });
  }

  ur::task<> use(ur::context& ctx, ur::channel& peer, bool computes) {
    co_await ctx.sleep(100ms);
    ++ready_;
    if (computes) {
      may_go_on_.wait();
      co_await peer.send_value(1);
    }
    co_await peer.recv_value<int>();
    if (!computes) co_await peer.send_value(2);
    if (!computes) co_await peer.wait_closed();
    co_await peer.close();
  }

  std::atomic<int> ready_ = 0;
  std::promise<std::string> listening_;
  std::promise<void> done_;
  std::future<void> may_go_on_ = done_.get_future();
  std::future<std::string> accepting_;
  std::future<std::string> connecting_;
};

/// Deletes the cable usb0 once usb1 leads to `far`. A neighbour solicitation that is sent too early
/// is repeated only after a second, which is half the peer timeout.
void leave_only_usb1(const test::hosts& bed, const std::string& far) {
  using namespace ur::detail;
  std::jthread([&] {
    const tcp_way way{"usb1", {}, look_up({far, 0}, true).at(0)};
    bed.enter(1);
    const descriptor door = listen_at(look_up({way.to.is_v4() ? "0.0.0.0" : "::", 0}, true).at(0));
    bind_to_interface(door.get(), "usb1");
    const std::uint16_t port = local_address_of(door.get()).port();
    bed.enter(0);
    ur::context ctx;
    CHECK(test::becomes_true([&] {
      auto connecting = ur::with_timeout(connect_by(loop_of(ctx), way, port, 0), 200ms);
      return ctx.run(ur::attempt(std::move(connecting))).has_value();
    }));
  }).join();
  test::ip(bed, 0, "link delete usb0");
}

}  // namespace

TEST_CASE("a peer that computes is not lost when all its connections are reset") {
  const test::meeting place = test::with_peer_timeout(test::one_tcp_lane(), 2s);
  computing_pair one(computing_pair::side::connecting, place);
  computing_pair other(computing_pair::side::accepting, place);
  CHECK(test::reset_all_connections() > 0);
  std::this_thread::sleep_for(3s);
  one.finish();
  other.finish();
}

TEST_CASE("a peer that computes is not lost when its cables fail in turn") {
  if (!test::hosts::available()) return;
  const test::hosts bed("up 200mbit 200mbit");
  const test::meeting place = test::with_peer_timeout({"0.0.0.0:0", "tcp"}, 2s);
  computing_pair one(computing_pair::side::connecting, place, &bed);
  computing_pair other(computing_pair::side::accepting, place, &bed);
  bed("mute 0");
  std::this_thread::sleep_for(4s);  // Its connections time out.
  bed("plug 0");
  bed("mute 1");
  std::this_thread::sleep_for(3s);
  bed("plug 1");
  one.finish();
  other.finish();
}

TEST_CASE(
    "a peer that computes is not lost when a cable with only link-local addresses is renamed") {
  if (!test::hosts::available()) return;
  const test::hosts bed("hosts 2");
  const auto plug_as = [&](const std::string& name) {
    test::plug_in(bed, {name, "fe80::1/64 nodad"}, {name, "fe80::2/64 nodad"});
  };
  plug_as("usb0");
  const test::meeting place = test::with_peer_timeout({"[::]:0", "tcp"}, 2s);
  computing_pair one(computing_pair::side::connecting, place, &bed, "[fe80::2%usb0]");
  computing_pair other(computing_pair::side::accepting, place, &bed, "[fe80::2%usb0]");
  plug_as("usb1");
  leave_only_usb1(bed, "fe80::2");
  std::this_thread::sleep_for(3s);
  one.finish();
  other.finish();
}

TEST_CASE("a peer that computes is not lost when its cable on a shared subnet is renamed") {
  if (!test::hosts::available()) return;
  const test::hosts bed("hosts 2");
  test::set_on_both(bed, "ipv4.conf.all.rp_filter=2");
  const auto plug_as = [&](const std::string& name) {
    test::plug_in(bed, {name, "169.254.1.1/16"}, {name, "169.254.1.2/16"});
  };
  plug_as("usb0");
  const test::meeting place = test::with_peer_timeout({"0.0.0.0:0", "tcp"}, 2s);
  computing_pair pair(computing_pair::side::connecting, place, &bed, "169.254.1.2");
  // The routing table will lead to this port, and not to the cable.
  test::ip(bed, 0,
           "link add away up type veth peer name other; link set other up; "
           "address add 169.254.2.1/16 dev other");
  plug_as("usb1");
  leave_only_usb1(bed, "169.254.1.2");
  std::this_thread::sleep_for(3s);
  pair.finish();
}
