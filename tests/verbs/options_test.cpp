// `verbs::queue_pair_options`, and the native handles.

#include "verbs/raw_ends.hpp"

using test::raw_ends;

DEVICES_TEST("a queue pair's options reach the device") {
  const test::scoped_variable overruled("USBRDMA_SERVICE_LEVEL", "5");
  // In the guest, which rows of the GID table are filled depends on the tests that ran before.
  const auto gid_index = cables.is_model() ? std::optional<std::uint32_t>(1) : std::nullopt;
  raw_ends ends(ctx, cables,
                {.send_depth = 5,
                 .receive_depth = 300,
                 .send_sges = 2,
                 .receive_sges = 3,
                 .mtu = 512,
                 .psn = 0xff'fffe,
                 .gid_index = gid_index,
                 .service_level = 0,
                 .traffic_class = 104,
                 .hop_limit = 3,
                 .timeout = 1s,
                 .retry_count = 2,
                 .rnr_retry = 5,
                 .rnr_delay = 1ms,
                 .max_reads = 2,
                 .max_peer_reads = 8});
  CHECK(ends.near.local().psn == 0xff'fffe);
  co_await ends.connect();
  for (int i = 0; i < 3; ++i) co_await ends.exchange(5000);
  ibv_qp_attr is{};
  ibv_qp_init_attr made{};
  REQUIRE(ibv_query_qp(ends.near.native_handle(), &is, IBV_QP_AV | IBV_QP_CAP, &made) == 0);
  CHECK((is.cap.max_send_wr >= 5 && is.cap.max_recv_wr >= 300));
  CHECK((is.cap.max_send_sge >= 2 && is.cap.max_recv_sge >= 3));
  CHECK(is.path_mtu == IBV_MTU_512);
  if (gid_index) CHECK(is.ah_attr.grh.sgid_index == *gid_index);
  CHECK(is.ah_attr.sl == 0);
  CHECK(is.ah_attr.grh.traffic_class == 104);
  if (cables.is_model()) CHECK(is.ah_attr.grh.hop_limit == 3);  // Linux puts in the route's.
  CHECK(is.timeout == 18);
  CHECK(is.retry_cnt == 2);
  CHECK(is.rnr_retry == 5);
  CHECK(is.min_rnr_timer == 14);
  CHECK(is.max_rd_atomic == 2);
  CHECK(is.max_dest_rd_atomic == 8);
}

DEVICES_TEST("an option that the device cannot meet is an error that names it") {
  using options = ur::verbs::queue_pair_options;
  ur::verbs::device device(ctx, cables.device(0, 0));
  const auto refused = [&](const options& bad, const char* words,
                           ur::errc code = ur::errc::invalid_argument) {
    test::throws([&] { return ur::verbs::queue_pair(device, bad); }, code, words);
  };
  refused({.send_depth = 0}, "send_depth");
  refused({.receive_depth = UINT32_MAX}, "receive_depth");
  refused({.send_sges = 33}, "send_sges");
  refused({.receive_sges = 0}, "receive_sges");
  refused({.mtu = 1500}, "mtu");
  refused({.mtu = 8192}, "mtu");
  refused({.psn = 1 << 24}, "psn");
  refused({.gid_index = 7}, "gid_index is 7");
  refused({.service_level = 16}, "service_level");
  refused({.traffic_class = 256}, "traffic_class");
  refused({.hop_limit = 256}, "hop_limit");
  refused({.timeout = 3h}, "timeout");
  refused({.retry_count = 8}, "retry_count");
  refused({.rnr_retry = 8}, "rnr_retry");
  refused({.rnr_delay = -1ms}, "rnr_delay");
  refused({.max_reads = 256}, "max_reads");
  refused({.max_peer_reads = 256}, "max_peer_reads");
  const bool usb4 = device.info().usb4;
  refused({.max_inline = 100'000}, "max_inline",
          usb4 ? ur::errc::not_supported : ur::errc::invalid_argument);
  if (usb4) refused({.timeout = 0s}, "for ever", ur::errc::not_supported);

  const options chosen = ur::verbs::queue_pair(device).options();
  CHECK(chosen.send_sges == 4U);
  CHECK(chosen.mtu == device.info().mtu);
  CHECK((chosen.max_inline == 0U) == usb4);
  co_return;
}

DEVICES_TEST("native handles are the objects that the device, a window and a queue pair use") {
  raw_ends ends(ctx, cables);
  ibv_pd* const pd = ends.near_device.native_pd();
  CHECK(pd->context == ends.near_device.native_handle());
  CHECK(ends.near.native_handle()->pd == pd);
  CHECK(ends.near.native_handle()->qp_num == ends.near.local().queue_pair_number);
  CHECK(ends.near.native_handle()->recv_cq == ends.near.native_cq());

  ur::region<int> memory = ctx.allocate<int>(10);
  const auto local = ends.near_device.register_local(memory.slice(2, 3));
  const ibv_mr& registered = *local.native_handle();
  CHECK((registered.pd == pd && registered.addr == &memory[2] && registered.length == 12));
  CHECK(registered.rkey == local.remote().key());
  co_await ends.connect();
  std::array<int, 3> buffer{};
  const auto outcome = co_await ur::attempt(ends.far.read(buffer, local.remote()));
  CHECK_FALSE(outcome.has_value());
  cables.expect_refused_access();
  memory = {};
  CHECK(local.native_handle() == nullptr);
}
