#pragma once

// The body of `join`.

#include <memory>

#include <usbrdma/group/detail/bootstrap/user_rendezvous.hpp>
#include <usbrdma/group/detail/bootstrap/wireup.hpp>
#include <usbrdma/group/detail/relay_service.hpp>

namespace usbrdma::inline USBRDMA_ABI {
namespace detail {

inline group make_group(context& ctx, const join_settings& self, topology map,
                        channel_table channels, const per_rank<std::string>& ids) {
  topology_access::require_connected(map, "join");
  auto shared = std::make_shared<split_context>(split_context{
      &ctx, loop_of(ctx).lock(), self.rank,
      relay_service::start(loop_of(ctx), self.rank, map, self.channel, ids, channels)});
  shared_channels owners;
  for (std::optional<channel>& link : channels) {
    owners.push_back(link ? std::make_shared<channel>(std::move(*link)) : nullptr);
  }
  return internal::make<group>(std::move(shared), 0U, self.rank, std::move(map), std::move(owners),
                               self.collective_timeout);
}

inline task<group> run_join(context& ctx, join_options options) {
  join_settings self(options);
  const rank_location where = own_location();
  log(log_level::info, "rank ", self.rank, " of ", self.size, ", from ", self.source);
  if (self.size == 1) {
    auto alone = internal::make<topology>(per_rank<rank_location>(1, where),
                                          per_rank<per_rank<link_info>>(1, per_rank<link_info>(1)));
    co_return make_group(ctx, self, std::move(alone), channel_table(1), {});
  }
  if (self.channel.id.empty()) self.channel.id = rank_title(self.rank, where.name);

  wireup steps(ctx, self, where);
  if (options.exchange) {
    user_rendezvous given(self, options, where.name);
    co_await given.run(given.find_locality(self, where.machine));
    co_await given.run(steps.run(given));
  } else {
    bootstrap tree(ctx, self, where.name, steps.own().join_id, wireup::rounds);
    co_await tree.run(steps.run(tree));
  }
  co_return make_group(ctx, self, steps.take_map(), steps.take_channels(), steps.ids());
}

}  // namespace detail

task<group> join(context& ctx, const join_options& options) {
  return detail::run_join(ctx, options);
}

}  // namespace usbrdma::inline USBRDMA_ABI
