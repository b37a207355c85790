// Channels, listeners and grants.

#include <variant>

#include <usbrdma/auth/shared_key.hpp>

#include "bindings.hpp"

namespace extension {
namespace {

using channel = owned<channel_ref>;
using listener = owned<ur::listener>;
using remote = ur::remote<std::byte>;
using remote_fields = std::tuple<std::uint64_t, std::uint64_t, std::size_t>;

template <class Byte>
struct exposed_bytes {
  exposed_bytes(ur::channel& peer, std::span<Byte> memory, ur::access rights)
      : region(shared_context().adopt(memory)), grant(peer.expose(region, rights)) {}

  ur::region<Byte> region;
  ur::grant<Byte> grant;
};

/// The peer loses access before the memory goes.
struct exposure {
  buffer memory;
  std::variant<exposed_bytes<std::byte>, exposed_bytes<const std::byte>> exposed;
};

using grant = owned<exposure>;

remote as_remote(const remote_fields& fields) { return std::make_from_tuple<remote>(fields); }

template <class T>
remote_fields fields_of(ur::remote<T> far) {
  return {far.address(), far.key(), far.size()};
}

ur::task<remote_fields> recv_remote(ur::channel& peer, ur::tag label) {
  const remote far = co_await peer.recv_value<remote>(label);
  co_return fields_of(far);
}

void make_options(ur::channel_options* self, std::string id, std::string lanes,
                  std::optional<std::int64_t> peer_timeout,
                  std::optional<std::int64_t> connect_timeout,
                  const std::optional<std::filesystem::path>& key_file) {
  ur::channel_options options;
  options.id = std::move(id);
  options.lanes = std::move(lanes);
  options.peer_timeout = as_time(peer_timeout);
  options.connect_timeout = as_time(connect_timeout).value_or(options.connect_timeout);
  options.authenticator = key_file ? ur::auth::load_key(*key_file) : ur::auth::find_key();
  new (self) ur::channel_options(std::move(options));
}

grant expose(const channel& self, nb::handle object, bool may_read, bool may_write) {
  ur::channel& peer = *self->target;
  const buffer memory = buffer_of(object);
  if (!may_write)
    return make_owned<exposure>(
        exposure{memory, exposed_bytes(peer, memory.elements.bytes(), ur::access::read)});
  const ur::access rights = may_read ? ur::access::read_write : ur::access::write;
  return make_owned<exposure>(
      exposure{memory, exposed_bytes(peer, writable_bytes(memory.elements), rights)});
}

auto lanes_of(const channel& self) {
  using fields = std::tuple<std::string, std::string, std::string, double, double, std::uint64_t,
                            std::uint64_t, std::uint64_t>;
  std::vector<fields> all;
  for (const ur::lane_info& lane : self->target->lanes()) {
    all.emplace_back(lane.name, lane.peer_name, ur::to_string(lane.state), lane.rate,
                     std::chrono::duration<double>(lane.round_trip).count(), lane.bytes_sent,
                     lane.bytes_received, lane.recoveries);
  }
  return all;
}

void bind_messages(nb::class_<channel>& type) {
  using self_type = nb::pointer_and_handle<channel>;
  type.def("send", [](self_type self, nb::handle data, std::uint64_t tag) {
    holdings held(self.h);
    ur::task<> work = for_message(held.add(data)).visit([&](auto elements) {
      return as_task((*self.p)->target->send(elements, ur::tag{tag}));
    });
    return prepare(std::move(work), std::move(held));
  });
  type.def("recv", [](self_type self, nb::handle into, std::uint64_t tag, std::uint64_t mask) {
    holdings held(self.h);
    ur::task<message> work =
        for_message(held.add(into)).visit_writable([&]<class T>(std::span<T> elements) {
          return as_message((*self.p)->target->recv(elements, ur::tag_mask(ur::tag{tag}, mask)),
                            sizeof(T));
        });
    return prepare(std::move(work), std::move(held));
  });
  type.def("probe", [](self_type self, std::uint64_t tag, std::uint64_t mask) {
    return prepare(as_message((*self.p)->target->probe(ur::tag_mask(ur::tag{tag}, mask)), 1),
                   holdings(self.h));
  });
  type.def("flush", [](self_type self) {
    return prepare(as_task((*self.p)->target->flush()), holdings(self.h));
  });
  type.def("close",
           [](self_type self) { return prepare((*self.p)->target->close(), holdings(self.h)); });
}

void bind_one_sided(nb::class_<channel>& type) {
  using self_type = nb::pointer_and_handle<channel>;
  type.def("expose", &expose, nb::keep_alive<0, 1>());
  type.def("send_remote", [](self_type self, const remote_fields& far, std::uint64_t tag) {
    return prepare(as_task((*self.p)->target->send_value(as_remote(far), ur::tag{tag})),
                   holdings(self.h));
  });
  type.def("recv_remote", [](self_type self, std::uint64_t tag) {
    return prepare(recv_remote(*(*self.p)->target, ur::tag{tag}), holdings(self.h));
  });
  type.def("write", [](self_type self, nb::handle data, const remote_fields& far) {
    holdings held(self.h);
    ur::task<> work = as_task((*self.p)->target->write(held.add(data).bytes(), as_remote(far)));
    return prepare(std::move(work), std::move(held));
  });
  type.def("read", [](self_type self, nb::handle into, const remote_fields& far) {
    holdings held(self.h);
    ur::task<> work =
        as_task((*self.p)->target->read(writable_bytes(held.add(into)), as_remote(far)));
    return prepare(std::move(work), std::move(held));
  });
}

}  // namespace

void bind_channel(nb::module_& module) {
  nb::class_<ur::channel_options>(module, "Options")
      .def("__init__", &make_options, nb::arg("id"), nb::arg("lanes"),
           nb::arg("peer_timeout").none(), nb::arg("connect_timeout").none(),
           nb::arg("key_file").none());

  nb::class_<grant>(module, "Grant")
      .def("remote",
           [](const grant& self) {
             return std::visit([](auto& each) { return fields_of(each.grant.remote()); },
                               self->exposed);
           })
      .def("revoke", [](nb::pointer_and_handle<grant> self) {
        const auto revoke = [](auto& each) { return each.grant.revoke(); };
        return prepare(std::visit(revoke, (*self.p)->exposed), holdings(self.h));
      });

  nb::class_<channel> type(module, "Channel");
  type.def("peer_id", [](const channel& self) { return self->target->peer_id(); });
  type.def("lanes", &lanes_of);
  bind_messages(type);
  bind_one_sided(type);

  nb::class_<listener>(module, "Listener")
      .def("accept",
           [](nb::pointer_and_handle<listener> self) {
             return prepare(as_owned<channel_ref>((*self.p)->accept()), holdings(self.h));
           })
      .def("addresses", [](const listener& self) { return self->addresses(); })
      .def("close", [](const listener& self) { self->close(); });

  module.def("connect", [](const std::string& address, const ur::channel_options& options) {
    return prepare(as_owned<channel_ref>(ur::connect(shared_context(), address, options)),
                   holdings());
  });
  module.def("listen", [](const std::string& address, const ur::channel_options& options) {
    ur::context& context = shared_context();
    std::unique_ptr<ur::listener> made;
    without_gil(
        [&] { made = std::make_unique<ur::listener>(ur::listen(context, address, options)); });
    return listener(std::move(made));
  });
}

}  // namespace extension
