// Model weights: `pull`, `sync`, `open` and the lists.

#include <usbrdma/models/list.hpp>
#include <usbrdma/models/pull.hpp>
#include <usbrdma/models/served_model.hpp>
#include <usbrdma/models/sync.hpp>

#include "bindings.hpp"

namespace extension {
namespace {

namespace models = ur::models;
using std::filesystem::path;
using cached_model = owned<models::cached_model>;
using served_model = owned<models::served_model>;
using report = std::tuple<path, std::uint64_t, std::uint64_t, std::uint64_t, std::uint64_t, double>;
using patterns = std::vector<std::string>;
// A name is a path, since it need not be UTF-8.
using model_row = std::tuple<path, std::uint64_t, std::uint64_t>;
using cache_row = std::tuple<path, std::uint64_t, std::uint64_t, path, std::string, bool, bool>;

report fields_of(const models::transfer_report& done) {
  return {done.path,           done.files,      done.bytes,
          done.bytes_received, done.bytes_sent, done.elapsed.count()};
}

ur::task<report> as_report(ur::task<models::sync_report> work) {
  const models::sync_report done = co_await std::move(work);
  co_return fields_of(done);
}

ur::task<std::vector<model_row>> as_rows(ur::task<std::vector<models::model_info>> work) {
  const std::vector<models::model_info> found = co_await std::move(work);
  std::vector<model_row> rows;
  rows.reserve(found.size());
  for (const models::model_info& each : found) rows.emplace_back(each.name, each.files, each.bytes);
  co_return rows;
}

std::vector<cache_row> list_cache(const path& cache) {
  std::vector<cache_row> rows;
  without_gil([&] {
    for (const models::cached_model_info& each : models::list_cache(cache).models) {
      rows.emplace_back(each.name, each.files, each.bytes, each.path, each.store, each.pinned,
                        each.whole);
    }
  });
  return rows;
}

operation pull_model(const std::string& store, const path& name, const path& cache,
                     std::uint64_t cache_size, bool pin, bool verify, std::uint64_t rate_limit,
                     const patterns& exclude, const ur::channel_options& channel) {
  models::pull_options options;
  options.cache = cache;
  options.cache_size = cache_size;
  options.pin = pin;
  options.verify = verify;
  options.rate_limit = rate_limit;
  options.exclude = exclude;
  options.channel = channel;
  return prepare(
      as_owned<models::cached_model>(models::pull(shared_context(), store, name, options)),
      holdings());
}

}  // namespace

void bind_models(nb::module_& module) {
  nb::class_<cached_model>(module, "CachedModel")
      .def("report", [](const cached_model& self) { return fields_of(self->report()); })
      .def("outcome", [](const cached_model& self) { return static_cast<int>(self->outcome()); });

  using served_self = nb::pointer_and_handle<served_model>;
  nb::class_<served_model>(module, "ServedModel")
      .def("files",
           [](const served_model& self) {
             std::vector<std::tuple<path, std::uint64_t>> all;
             for (const models::served_file& each : self->files())
               all.emplace_back(each.name, each.size);
             return all;
           })
      .def("read",
           [](served_self self, const path& file, std::uint64_t offset, nb::handle into) {
             holdings held(self.h);
             ur::task<> work = (*self.p)->read(file, offset, writable_bytes(held.add(into)));
             return prepare(std::move(work), std::move(held));
           })
      .def("close", [](served_self self) { return prepare((*self.p)->close(), holdings(self.h)); });

  module.def("pull", &pull_model);
  module.def("unpin", [](const path& cache, const path& name, const patterns& exclude) {
    without_gil([&] { models::unpin(cache, name, exclude); });
  });
  module.def("list_cache", &list_cache);
  module.def("list_store", [](const std::string& store, const ur::channel_options& options) {
    return prepare(as_rows(models::list_store(shared_context(), store, options)), holdings());
  });
  module.def(
      "open", [](const std::string& store, const path& name, const ur::channel_options& options) {
        return prepare(
            as_owned<models::served_model>(models::open(shared_context(), store, name, options)),
            holdings());
      });
  module.def("sync", [](nb::pointer_and_handle<owned<ur::group>> ranks, const path& target,
                        std::uint64_t rate_limit, const patterns& exclude, bool follow_links) {
    models::transfer_options options;
    options.exclude = exclude;
    options.follow_links = follow_links;
    options.rate_limit = rate_limit;
    return prepare(as_report(models::sync(shared_context(), **ranks.p, target, options)),
                   holdings(ranks.h));
  });
}

}  // namespace extension
