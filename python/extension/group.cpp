// Joining, and the collectives.

#include "bindings.hpp"

namespace extension {
namespace {

using group = owned<ur::group>;
using group_self = nb::pointer_and_handle<group>;

/// Hands each round of `join_options::exchange` to a Python thread.
struct exchange_rounds {
  ur::task_queue<std::string> requests{2};
  ur::task_queue<std::vector<std::string>> answers{2};
};

using exchange = owned<exchange_rounds>;

ur::task<std::vector<std::string>> ask(exchange_rounds& rounds, std::string own) {
  co_await rounds.requests.push_from(own);
  std::optional<std::vector<std::string>> all = co_await rounds.answers.pop();
  co_return std::move(all).value();  // NOLINT(*-unchecked-optional-access): it is never closed.
}

/// Yields nothing once the join has ended.
ur::task<std::optional<std::vector<std::uint8_t>>> next_request(exchange_rounds& rounds) {
  const std::optional<std::string> own = co_await rounds.requests.pop();
  if (!own) co_return std::nullopt;
  co_return std::vector<std::uint8_t>(own->begin(), own->end());
}

ur::task<ur::group> join_and_close(ur::task<ur::group> joining, exchange_rounds* rounds) {
  ur::result<ur::group> joined = co_await ur::attempt(std::move(joining));
  if (rounds != nullptr) rounds->requests.close();
  co_return std::move(joined).value();
}

operation join_group(std::optional<int> rank, std::optional<int> size, std::string coordinator,
                     std::string job, std::optional<std::int64_t> timeout,
                     std::optional<std::int64_t> collective_timeout,
                     const ur::channel_options& channel, nb::handle through) {
  ur::join_options options;
  options.rank = rank;
  options.size = size;
  options.coordinator = std::move(coordinator);
  options.job = std::move(job);
  options.timeout = as_time(timeout);
  options.collective_timeout = as_time(collective_timeout);
  options.channel = channel;
  exchange_rounds* const rounds =
      through.is_none() ? nullptr : &*nb::cast<const exchange&>(through);
  if (rounds != nullptr)
    options.exchange = [rounds](std::string own) { return ask(*rounds, std::move(own)); };
  return prepare(as_owned<ur::group>(join_and_close(ur::join(shared_context(), options), rounds)),
                 holdings(through));
}

bool is_list(nb::handle operand) {
  return nb::isinstance<nb::list>(operand) || nb::isinstance<nb::tuple>(operand);
}

/// Calls `use` with `operand` as a list of blocks or as one buffer. None is an empty buffer.
template <class Use>
ur::task<> with_blocks(holdings& held, nb::handle operand, Use use) {
  if (is_list(operand)) return use(held.add_list(operand));
  return use(operand.is_none() ? ur::any_span() : held.add(operand));
}

/// `make(group, holdings)` gives the collective's task.
template <class Make>
operation collective(group_self self, Make make, ur::reduce how = ur::reduce::sum) {
  holdings held(self.h);
  ur::task<> work = make(**self.p, held);
  if (how != ur::reduce::sum && how != ur::reduce::average && held.has_complex())
    throw bad_buffer("complex numbers have only a sum and an average");
  return prepare(std::move(work), std::move(held));
}

void bind_reductions(nb::class_<group>& type) {
  type.def("all_reduce", [](group_self self, nb::handle data, ur::reduce how) {
    return collective(
        self,
        [&](ur::group& ranks, holdings& held) { return ranks.all_reduce(held.add(data), how); },
        how);
  });
  type.def("reduce", [](group_self self, nb::handle data, ur::reduce how, int root) {
    return collective(
        self,
        [&](ur::group& ranks, holdings& held) { return ranks.reduce(held.add(data), how, root); },
        how);
  });
  type.def("reduce_scatter", [](group_self self, nb::handle in, nb::handle out, ur::reduce how) {
    const auto make = [&](ur::group& ranks, holdings& held) {
      return with_blocks(
          held, in, [&](auto blocks) { return ranks.reduce_scatter(blocks, held.add(out), how); });
    };
    return collective(self, make, how);
  });
}

void bind_copies(nb::class_<group>& type) {
  type.def("broadcast", [](group_self self, nb::handle data, int root) {
    return collective(self, [&](ur::group& ranks, holdings& held) {
      return ranks.broadcast(held.add(data), root);
    });
  });
  type.def("all_gather", [](group_self self, nb::handle in, nb::handle out) {
    return collective(self, [&](ur::group& ranks, holdings& held) {
      return with_blocks(held, out,
                         [&](auto blocks) { return ranks.all_gather(held.add(in), blocks); });
    });
  });
  type.def(
      "gather",
      [](group_self self, nb::handle in, nb::handle out, int root) {
        return collective(self, [&](ur::group& ranks, holdings& held) {
          return with_blocks(held, out,
                             [&](auto blocks) { return ranks.gather(held.add(in), blocks, root); });
        });
      },
      nb::arg("data"), nb::arg("out").none(), nb::arg("root"));
  type.def(
      "scatter",
      [](group_self self, nb::handle in, nb::handle out, int root) {
        return collective(self, [&](ur::group& ranks, holdings& held) {
          return with_blocks(
              held, in, [&](auto blocks) { return ranks.scatter(blocks, held.add(out), root); });
        });
      },
      nb::arg("data").none(), nb::arg("out"), nb::arg("root"));
  type.def("all_to_all", [](group_self self, nb::handle in, nb::handle out) {
    if (is_list(in) != is_list(out))
      throw nb::type_error("all_to_all takes two lists or two buffers");
    return collective(self, [&](ur::group& ranks, holdings& held) {
      if (is_list(in)) return ranks.all_to_all(held.add_list(in), held.add_list(out));
      return ranks.all_to_all(held.add(in), held.add(out));
    });
  });
}

}  // namespace

void bind_group(nb::module_& module) {
  nb::enum_<ur::reduce>(module, "Reduce", "How a collective joins the elements of its ranks.")
      .value("SUM", ur::reduce::sum)
      .value("AVERAGE", ur::reduce::average)
      .value("PRODUCT", ur::reduce::product)
      .value("MIN", ur::reduce::min)
      .value("MAX", ur::reduce::max)
      .value("BIT_AND", ur::reduce::bit_and)
      .value("BIT_OR", ur::reduce::bit_or)
      .value("BIT_XOR", ur::reduce::bit_xor);

  nb::class_<exchange>(module, "Exchange")
      .def("__init__", [](exchange* self) { new (self) exchange(make_owned<exchange_rounds>()); })
      .def("next",
           [](nb::pointer_and_handle<exchange> self) {
             return prepare(next_request(**self.p), holdings(self.h));
           })
      .def("answer", [](const exchange& self, const std::vector<nb::bytes>& messages) {
        std::vector<std::string> all;
        all.reserve(messages.size());
        for (const nb::bytes& each : messages) all.emplace_back(each.c_str(), each.size());
        if (!self->answers.try_push(std::move(all)))
          throw nb::value_error("no round awaits an answer");
      });

  nb::class_<group> type(module, "Group");
  type.def("rank", [](const group& self) { return self->rank(); });
  type.def("size", [](const group& self) { return self->size(); });
  type.def("name", [](const group& self, int rank) { return self->topology().name(rank); });
  type.def("awaited_ranks", [](const group& self) { return self->awaited_ranks(); });
  type.def(
      "peer",
      [](const group& self, int rank) { return make_owned<channel_ref>(&self->peer(rank)); },
      nb::keep_alive<0, 1>());
  type.def("recv_any", [](group_self self, nb::handle into, std::uint64_t tag, std::uint64_t mask) {
    holdings held(self.h);
    ur::task<message> work =
        for_message(held.add(into)).visit_writable([&]<class T>(std::span<T> elements) {
          return as_message((*self.p)->recv_any(elements, ur::tag_mask(ur::tag{tag}, mask)),
                            sizeof(T));
        });
    return prepare(std::move(work), std::move(held));
  });
  type.def("barrier",
           [](group_self self) { return prepare((*self.p)->barrier(), holdings(self.h)); });
  type.def("decline",
           [](group_self self) { return prepare((*self.p)->decline(), holdings(self.h)); });
  type.def("split", [](group_self self, int color) {
    return prepare(as_owned<ur::group>((*self.p)->split(color)), holdings(self.h));
  });
  type.def(
      "subgroup",
      [](group_self self, const std::vector<int>& members, std::optional<std::int64_t> timeout) {
        return prepare(as_owned<ur::group>((*self.p)->subgroup(members, as_time(timeout))),
                       holdings(self.h));
      },
      nb::arg("members"), nb::arg("timeout").none());
  type.def("close", [](group_self self) { return prepare((*self.p)->close(), holdings(self.h)); });
  bind_reductions(type);
  bind_copies(type);

  module.def("join", &join_group, nb::arg("rank").none(), nb::arg("size").none(),
             nb::arg("coordinator"), nb::arg("job"), nb::arg("timeout").none(),
             nb::arg("collective_timeout").none(), nb::arg("options"), nb::arg("exchange").none());
}

}  // namespace extension
