// The library as a host finds, loads and unloads it.

#include "scenes.hpp"

namespace {

using nccl::status;
using test::demand;
using test::set_variable;

template <class Table, class Properties>
void check_device(const Table& table, Properties& found) {
  int count = 0;
  demand(table.name == std::string("usbrdma"));
  demand(table.devices(&count) == status::success && count == 1);
  demand(table.get_properties(1, &found) == status::invalid_argument);
  demand(table.get_properties(0, &found) == status::success);
  demand(found.pointer_support == nccl::host_memory && found.max_recvs == 8 && found.speed > 0 &&
         found.latency > 0);
}

std::string output_of(const std::string& command, const std::string& file) {
  FILE* listing = ::popen((command + " '" + file + "'").c_str(), "re");
  REQUIRE(listing != nullptr);
  std::string text(16'384, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), listing));
  CHECK(::pclose(listing) == 0);
  return text;
}

}  // namespace

TEST_CASE("each library has its own SONAME, exports only the two tables, and needs little") {
  for (const std::filesystem::path library : {PLUGIN, RCCL_PLUGIN}) {
    CHECK(output_of("nm --dynamic --defined-only --just-symbols", library) ==
          "ncclNetPlugin_v11\nncclNetPlugin_v8\n");
    const std::string entries = output_of("readelf --dynamic", library);
    CHECK(entries.find("soname: [" + library.filename().string() + "]") != std::string::npos);
    CHECK(entries.find("liburing") == std::string::npos);
    CHECK(entries.find("libsodium") == std::string::npos);
  }
  test::on_two_ranks([](const test::rank& me) {
    const nccl::host net(me.number == 0 ? PLUGIN : RCCL_PLUGIN, 11);
    test::mesh(net, &me, {1000}).exchange(5);
  });
}

TEST_CASE("a process connects to itself, also after it has unloaded the library") {
  test::on_two_ranks([](const test::rank& me) {
    if (me.number == 1) set_variable("USBRDMA_LANES", "tcp");
    for (const int version : {8, 11, 11}) {
      const nccl::host net(PLUGIN, version);
      nccl::properties_v8 old{};
      nccl::properties_v11 recent{};
      version == 8 ? check_device(*net.v8, old) : check_device(*net.v11, recent);
      demand(version == 8 || (recent.max_p2p_bytes == 1 << 30 && recent.merged_count == 1));
      test::mesh(net, nullptr, {100, 100'000}).exchange(50);
    }
  });
}

TEST_CASE("a forked child that calls init gets a plugin of its own") {
  // TSan ends a process that starts a thread after such a fork.
  if (::dlsym(RTLD_DEFAULT, "__tsan_init") != nullptr) return;
  test::on_two_ranks([](const test::rank& /*me*/) {
    const nccl::host net(PLUGIN, 11);
    test::mesh mesh(net, nullptr, {100'000});
    test::child_process child([] {
      const nccl::host own(PLUGIN, 11);
      test::mesh(own, nullptr, {100'000}).exchange(20);
    });
    demand(child.wait() == 0);
    mesh.exchange(20);
  });
}
