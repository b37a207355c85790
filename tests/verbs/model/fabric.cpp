// What a test does to the model, and asks of it.

#include <arpa/inet.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "world.hpp"

namespace model {
namespace {

std::atomic<world*> active_world{nullptr};

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(std::string("the model cannot ") + what);
}

std::vector<gid_row> default_gids(family kind, int cable, const cable_end& end) {
  const std::string host = std::to_string(end.host + 1);
  if (kind == family::usb4) {  // Every rail of every cable shows those of one netdev.
    return {{"fe80::" + host}, {"::ffff:192.0.2." + host}};
  }
  const std::string subnet = std::to_string(cable);
  if (kind == family::infiniband) return {{"fe80::" + subnet + ":" + host, IBV_GID_TYPE_IB}};
  return {{"fe80::" + subnet + ":" + host}, {"::ffff:10.99." + subnet + "." + host}};
}

int controller_of(const port& end, int cable) {
  return end.plan.controller.value_or((2 * cable) + (&end == &end.link->b ? 1 : 0));
}

void add_devices(world& all, port& end, int cable) {
  const cable_plan& plan = end.link->plan;
  const int controller = controller_of(end, cable);
  end.lid = plan.kind == family::infiniband ? static_cast<std::uint16_t>(controller + 1) : 0;
  end.peer_id = ++all.hosts[end.plan.host].last_peer_id;
  end.rails.resize(static_cast<std::size_t>(plan.rails));
  if (!end.plan.gids) end.plan.gids = default_gids(plan.kind, cable, end.plan);
  for (int rail = 0; rail < plan.rails; ++rail) {
    const std::string name = is_usb4(end) ? "usb4_rdma" + std::to_string((5 * controller) + rail)
                                          : "card" + std::to_string(controller);
    device& added = all.devices.emplace_back();
    added.end = &end;
    added.rail = static_cast<std::size_t>(rail);
    added.transport_type = plan.kind == family::iwarp ? IBV_TRANSPORT_IWARP : IBV_TRANSPORT_IB;
    name.copy(added.name, sizeof added.name - 1);
    (all.sysfs / name).string().copy(added.ibdev_path, sizeof added.ibdev_path - 1);
    describe_device(added, controller, controller_of(*end.far, cable));
  }
}

port& end_of(world& all, int cable, int host) {
  model::cable& link = all.cables.at(cable);
  return link.a.plan.host == host ? link.a : link.b;
}

void set_condition(world& all, int cable, cable::state condition) {
  const std::scoped_lock lock(all.mutex);
  all.cables.at(cable).condition = condition;
  publish_devices(all);
}

std::vector<int> of_each_rail(world& all, int cable, int host, int rail::* figure) {
  const std::scoped_lock lock(all.mutex);
  std::vector<int> figures;
  for (const rail& each : end_of(all, cable, host).rails) figures.push_back(each.*figure);
  return figures;
}

}  // namespace

world* active() { return active_world.load(); }

ibv_gid parse_gid(const std::string& address) {
  ibv_gid gid{};
  if (inet_pton(AF_INET6, address.c_str(), gid.raw) != 1) {
    throw std::invalid_argument("not a GID: " + address);
  }
  return gid;
}

fabric::fabric() : world_(std::make_unique<world>()) {
  require(active() == nullptr, "have two fabrics at once");
  std::string folder = std::filesystem::temp_directory_path() / "usbrdma-model-XXXXXX";
  require(mkdtemp(folder.data()) != nullptr, "make a temporary folder");
  world_->sysfs = folder;
  require(setenv("SYSFS_PATH", folder.c_str(), 1) == 0, "set SYSFS_PATH");
  world_->retransmitter = std::thread([&all = *world_] {
    std::unique_lock lock(all.mutex);
    while (!all.ending.wait_for(lock, std::chrono::milliseconds(10), [&] { return all.ended; })) {
      all.retransmit_overdue();
      for (completion_queue& queue : all.completion_queues) all.release_late(queue);
    }
  });
  active_world = world_.get();
}

fabric::fabric(const cable_plan& only_cable) : fabric() { add_cable(only_cable); }

fabric::~fabric() {
  {
    const std::scoped_lock lock(world_->mutex);
    world_->ended = true;
  }
  world_->ending.notify_one();
  world_->retransmitter.join();
  active_world = nullptr;
  if (unsetenv("SYSFS_PATH") != 0) report("SYSFS_PATH was not unset");
  std::error_code ignored;
  std::filesystem::remove_all(world_->sysfs, ignored);
  for (const std::string& breach : world_->breaches) {
    report("breach of the verbs contract: " + breach);
  }
  if (live() != live_objects{}) report("verbs objects were leaked");
}

int fabric::add_cable(const cable_plan& plan) {
  const std::scoped_lock lock(world_->mutex);
  const int number = static_cast<int>(world_->cables.size());
  cable& added = world_->cables.emplace_back();
  added.plan = plan;
  added.a = {&added, &added.b, plan.a, 0, 0, {}};
  added.b = {&added, &added.a, plan.b, 0, 0, {}};
  add_devices(*world_, added.a, number);
  add_devices(*world_, added.b, number);
  publish_devices(*world_);
  return number;
}

std::vector<std::string> fabric::devices_of(int host) const {
  const std::scoped_lock lock(world_->mutex);
  std::vector<std::string> names;
  for (const device& each : world_->devices) {
    if (each.end->plan.host == host) names.emplace_back(each.name);
  }
  return names;
}

void fabric::pull(int cable) { set_condition(*world_, cable, cable::state::pulled); }
void fabric::mute(int cable) { set_condition(*world_, cable, cable::state::muted); }
void fabric::hold(int cable) { set_condition(*world_, cable, cable::state::held); }
void fabric::remove(int cable) { set_condition(*world_, cable, cable::state::removed); }

void fabric::plug(int cable) {
  const std::size_t still_open = open_contexts(cable);
  const std::scoped_lock lock(world_->mutex);
  model::cable& link = world_->cables.at(cable);
  if (link.condition == cable::state::removed && still_open != 0) {
    world_->breach("an open context keeps a removed device from going, and so from returning");
    return;
  }
  for (port* end : {&link.a, &link.b}) {
    if (is_up(*end)) continue;
    end->peer_id = ++world_->hosts[end->plan.host].last_peer_id;
    for (rail& each : end->rails) each.credits = model::rail_credits;
  }
  link.condition = cable::state::up;
  publish_devices(*world_);
  world_->in_flight = std::exchange(link.held, {});
  world_->deliver();
}

void fabric::set_rail(int cable, int host, int rail, bool present) {
  const std::scoped_lock lock(world_->mutex);
  end_of(*world_, cable, host).rails.at(rail).present = present;
  publish_devices(*world_);
}

void fabric::rediscover(int cable, int host) {
  const std::scoped_lock lock(world_->mutex);
  end_of(*world_, cable, host).peer_id = ++world_->hosts[host].last_peer_id;
}

void fabric::leak_credits(int cable) {
  const std::scoped_lock lock(world_->mutex);
  model::cable& link = world_->cables.at(cable);
  for (port* end : {&link.a, &link.b}) {
    for (rail& each : end->rails) each.credits = 0;
  }
}

void fabric::set_gids(int cable, int host, const std::vector<gid_row>& rows) {
  const std::scoped_lock lock(world_->mutex);
  end_of(*world_, cable, host).plan.gids = rows;
}

void fabric::lose_frames(double share, std::uint64_t seed) {
  const std::scoped_lock lock(world_->mutex);
  world_->loss = share;
  world_->random.seed(seed);
}

void fabric::reorder_completions(double share, std::uint64_t seed) {
  const std::scoped_lock lock(world_->mutex);
  world_->reordering = share;
  world_->random.seed(seed);
}

void fabric::stall_large_registrations(bool stalled) {
  const std::scoped_lock lock(world_->mutex);
  world_->registrations_stalled = stalled;
  world_->unstalled.notify_all();
}

void fabric::fail_completion(std::uint64_t nth) {
  const std::scoped_lock lock(world_->mutex);
  world_->completions_until_failure = nth;
  world_->struck.reset();
}

void fabric::misreport_completion(std::uint64_t nth) {
  const std::scoped_lock lock(world_->mutex);
  world_->completions_until_misreport = nth;
  world_->struck.reset();
}

void fabric::fail_setup_call(int host, std::uint64_t nth) {
  const std::scoped_lock lock(world_->mutex);
  world_->hosts[host].setup_calls_until_failure = nth;
  if (nth != 0) world_->struck.reset();
}

std::optional<std::string> fabric::struck() const {
  const std::scoped_lock lock(world_->mutex);
  return world_->struck;
}

void fabric::suppress_notifications(std::uint64_t period) {
  const std::scoped_lock lock(world_->mutex);
  world_->suppression_period = period;
}

std::uint64_t fabric::suppressed_notifications() const {
  const std::scoped_lock lock(world_->mutex);
  return world_->suppressed;
}

void fabric::limit_memlock(std::size_t bytes) {
  const std::scoped_lock lock(world_->mutex);
  world_->memlock = bytes;
}

call_counts fabric::calls(int host) const {
  const std::scoped_lock lock(world_->mutex);
  return world_->hosts[host].calls;
}

traffic fabric::carried(int cable) const {
  const std::scoped_lock lock(world_->mutex);
  return world_->cables.at(cable).carried;
}

live_objects fabric::live() const {
  const std::scoped_lock lock(world_->mutex);
  live_objects count;
  count.contexts = world_->contexts.size();
  count.registrations = world_->registrations.size();
  count.others =
      world_->domains.size() + world_->channels.size() + world_->completion_queues.size();
  for (const auto& [number, each] : world_->hosts) {
    count.queue_pairs += each.queue_pairs.size();
    count.pinned_bytes += each.pinned;
  }
  return count;
}

std::size_t fabric::open_contexts(int cable) const {
  const std::scoped_lock lock(world_->mutex);
  const model::cable* link = &world_->cables.at(cable);
  return std::ranges::count_if(world_->contexts,
                               [&](const context& each) { return each.end->link == link; });
}

std::size_t fabric::peak_pinned_bytes(int host) const {
  const std::scoped_lock lock(world_->mutex);
  return world_->hosts[host].peak_pinned;
}

std::vector<int> fabric::rail_loads(int cable, int host) const {
  return of_each_rail(*world_, cable, host, &rail::queue_pairs);
}

std::vector<int> fabric::rail_credits(int cable, int host) const {
  return of_each_rail(*world_, cable, host, &rail::credits);
}

std::vector<registered_range> fabric::registrations(int host) const {
  const std::scoped_lock lock(world_->mutex);
  std::vector<registered_range> ranges;
  for (const auto& [key, each] : world_->registrations) {
    if (&world_->host_of(each.context) != &world_->hosts[host]) continue;
    ranges.push_back({each.addr, each.length, each.access});
  }
  return ranges;
}

ibv_ah_attr fabric::last_route(int host) const {
  const std::scoped_lock lock(world_->mutex);
  return world_->hosts[host].last_route;
}

std::set<std::string> fabric::setup_calls_of(std::thread::id thread) const {
  const std::scoped_lock lock(world_->mutex);
  return world_->setup_calls[thread];
}

std::vector<std::string> fabric::take_breaches() {
  const std::scoped_lock lock(world_->mutex);
  return std::exchange(world_->breaches, {});
}

}  // namespace model
