// `usbrdma._core`. The package's Python classes give it names, defaults and docstrings.

#include <pthread.h>

#include "bindings.hpp"

namespace extension {
namespace {

void raise_error(const std::exception_ptr& thrown, void* error_class) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ur::error& failure) {
    const std::string_view text = failure.what();
    const int number = failure.code().value();
    const bool is_errc = failure.code() == static_cast<ur::errc>(number);
    auto* const type = static_cast<PyObject*>(error_class);
    PyObject* const message =
        PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace");
    const nb::object made = nb::steal(
        PyObject_CallFunction(type, "Nii", message, is_errc ? number : 0, is_errc ? 0 : number));
    if (made.is_valid()) PyErr_SetObject(type, made.ptr());
  }
}

void bind_memory(nb::module_& module) {
  using enum ur::data_type;
  nb::enum_<ur::data_type>(module, "DataType")
      .value("BYTE", byte)
      .value("BOOLEAN", boolean)
      .value("INT8", int8)
      .value("UINT8", uint8)
      .value("INT16", int16)
      .value("UINT16", uint16)
      .value("INT32", int32)
      .value("UINT32", uint32)
      .value("INT64", int64)
      .value("UINT64", uint64)
      .value("FLOAT16", float16)
      .value("BFLOAT16", bfloat16)
      .value("FLOAT32", float32)
      .value("FLOAT64", float64);

  // For the PyTorch backend, to which DLPack would add several microseconds a call.
  nb::class_<buffer>(module, "Memory")
      .def("__init__",
           [](buffer* self, nb::object owner, std::uintptr_t address, std::size_t count,
              ur::data_type type) {
             if (address == 0 && count > 0) throw bad_buffer("the tensor has no memory");
             // NOLINTNEXTLINE(performance-no-int-to-ptr)
             const ur::any_span elements(reinterpret_cast<void*>(address), count, type);
             new (self) buffer{elements, false, std::move(owner), {}};
           })
      .def("__len__", [](const buffer& self) { return self.elements.size(); })
      .def("slice", [](buffer part, std::size_t offset, std::size_t count) {
        part.elements = part.elements.slice(offset, count);
        return part;
      });
}

void bind_operation(nb::module_& module) {
  using queue = owned<std::shared_ptr<completions>>;
  nb::class_<queue>(module, "Completions")
      .def("__init__",
           [](queue* self) {
             new (self)
                 queue(make_owned<std::shared_ptr<completions>>(std::make_shared<completions>()));
           })
      .def("fileno", [](const queue& self) { return (*self)->descriptor(); })
      .def("take", [](const queue& self) { return (*self)->take(); });

  nb::class_<operation>(module, "Operation", nb::is_generic())
      .def("start", [](const operation& self) { self->start(); })
      .def("done", [](const operation& self) { return self->has_ended(); })
      .def("cancel", [](const operation& self) { self->cancel(); })
      .def(
          "wait",
          [](const operation& self, std::optional<double> seconds) { return self->wait(seconds); },
          nb::arg("seconds").none())
      .def("result", [](const operation& self) { return self->result(); })
      .def("run", [](const operation& self) { return self->run(); })
      .def("notify", [](const operation& self, const queue& ended, std::uint64_t token) {
        self->notify(*ended, token);
      });
}

}  // namespace
}  // namespace extension

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  // A forked child, and a daemon thread at exit, leave objects behind on purpose.
  nb::set_leak_warnings(false);
  if (::pthread_atfork(nullptr, nullptr, [] { ++extension::fork_depth; }) != 0)
    throw std::bad_alloc();

  nb::object error_class = nb::module_::import_("usbrdma.errors").attr("Error");
  nb::register_exception_translator(extension::raise_error, error_class.release().ptr());
  extension::bind_memory(module);
  extension::bind_operation(module);
  extension::bind_channel(module);
  extension::bind_group(module);
  extension::bind_models(module);
}
