// Finds the memory of a Python object, and keeps it in place.
#pragma once

#include <nanobind/ndarray.h>

#include <string>
#include <string_view>

#include "runtime.hpp"

namespace extension {

struct buffer {
  ur::any_span elements;
  bool is_complex = false;  ///< If so, `elements` are its real and imaginary parts.
  nb::object owner;
  nb::ndarray<nb::ro> tensor;
};

inline ur::error bad_buffer(const std::string& fault) {
  return {ur::errc::invalid_argument, fault};
}

/// Elements that have no `data_type` travel as bytes.
inline buffer typed(void* data, std::size_t size_bytes, nb::dlpack::dtype type, bool is_writable) {
  using enum ur::data_type;
  using code = nb::dlpack::dtype_code;
  const bool is_complex = code{type.code} == code::Complex;
  const unsigned bits = is_complex ? type.bits / 2U : type.bits;
  const auto by_width = [bits](std::array<ur::data_type, 4> choices) {
    return std::has_single_bit(bits) && bits >= 8 && bits <= 64
               ? choices.at(static_cast<std::size_t>(std::countr_zero(bits / 8)))
               : byte;
  };
  ur::data_type found = byte;
  if (code{type.code} == code::Int) found = by_width({int8, int16, int32, int64});
  if (code{type.code} == code::UInt) found = by_width({uint8, uint16, uint32, uint64});
  if (code{type.code} == code::Float || is_complex)
    found = by_width({byte, float16, float32, float64});
  if (code{type.code} == code::Bfloat) found = by_width({byte, bfloat16, byte, byte});
  if (code{type.code} == code::Bool) found = by_width({boolean, byte, byte, byte});

  const std::size_t count = found == byte ? size_bytes : size_bytes / (bits / 8);
  return {is_writable ? ur::any_span(data, count, found)
                      : ur::any_span(static_cast<const void*>(data), count, found),
          is_complex,
          {},
          {}};
}

/// `format` is in the notation of the `struct` module.
inline nb::dlpack::dtype type_of(std::string_view format, Py_ssize_t item_size) {
  using code = nb::dlpack::dtype_code;
  bool is_in_name = false;  // The fields of a structure have their names between colons.
  for (const char letter : format) {
    is_in_name ^= letter == ':';
    if (!is_in_name && letter == 'O')
      throw nb::type_error("Python objects cannot be sent as memory");
  }
  if (format.find_first_of("@=<") == 0) format.remove_prefix(1);
  const auto as = [item_size](code kind) {
    return nb::dlpack::dtype{static_cast<std::uint8_t>(kind),
                             static_cast<std::uint8_t>(item_size * 8), 1};
  };
  const auto is_among = [format](std::string_view letters) {
    return format.size() == 1 && letters.find(format) != std::string_view::npos;
  };
  if (is_among("bhilqn")) return as(code::Int);
  if (is_among("BHILQN")) return as(code::UInt);
  if (is_among("efd")) return as(code::Float);
  if (is_among("?")) return as(code::Bool);
  return format == "Zf" || format == "Zd" ? as(code::Complex) : nb::dlpack::dtype{};
}

inline ur::error not_contiguous() {
  return bad_buffer("the buffer is not contiguous in row-major order: pass a contiguous copy");
}

inline buffer from_buffer_protocol(nb::handle object) {
  nb::object view = nb::steal(PyMemoryView_FromObject(object.ptr()));
  if (!view.is_valid()) throw nb::python_error();
  const Py_buffer& layout = *PyMemoryView_GET_BUFFER(view.ptr());
  const nb::dlpack::dtype type = type_of(layout.format, layout.itemsize);
  if (PyBuffer_IsContiguous(&layout, 'C') == 0) throw not_contiguous();
  buffer found =
      typed(layout.buf, static_cast<std::size_t>(layout.len), type, layout.readonly == 0);
  found.owner = std::move(view);
  return found;
}

inline buffer from_dlpack(nb::handle object) {
  // Where this raises, nanobind tries other ways, which export a conjugated view unconjugated.
  object.attr("__dlpack__")();
  nb::ndarray<> writable;
  nb::ndarray<nb::ro> tensor;
  const bool is_writable = nb::try_cast(object, writable, false);
  if (!nb::try_cast(object, tensor, false)) {
    throw nb::type_error("the tensor's DLPack capsule cannot be read");
  }
  if (tensor.device_type() != nb::device::cpu::value)
    throw bad_buffer("the tensor is not in the CPU's memory");
  std::int64_t stride = 1;
  for (std::size_t axis = tensor.ndim(); axis-- > 0 && tensor.size() > 0;) {
    if (tensor.shape(axis) > 1 && tensor.stride(axis) != stride) throw not_contiguous();
    stride *= static_cast<std::int64_t>(tensor.shape(axis));
  }
  if (tensor.data() == nullptr && tensor.size() > 0) throw bad_buffer("the tensor has no memory");
  // NOLINTNEXTLINE(*-const-cast): it is written only if `is_writable`.
  buffer found =
      typed(const_cast<void*>(tensor.data()), tensor.nbytes(), tensor.dtype(), is_writable);
  found.tensor = std::move(tensor);
  return found;
}

inline buffer buffer_of(nb::handle object) {
  if (nb::isinstance<buffer>(object)) return nb::cast<const buffer&>(object);
  if (PyObject_CheckBuffer(object.ptr()) != 0) return from_buffer_protocol(object);
  if (nb::hasattr(object, "__dlpack__")) return from_dlpack(object);
  const std::string name = nb::inst_name(object).c_str();
  throw nb::type_error(("expected a buffer, an array or a tensor, not " + name).c_str());
}

/// In a message, unsigned bytes suit any type, as `bytes` and `bytearray` should.
inline ur::any_span for_message(const ur::any_span& elements) {
  if (elements.type() != ur::data_type::uint8) return elements;
  if (!elements.is_writable())
    return {elements.bytes().data(), elements.size(), ur::data_type::byte};
  return elements.visit_writable(
      [](auto all) { return ur::any_span(all.data(), all.size_bytes(), ur::data_type::byte); });
}

inline std::span<std::byte> writable_bytes(const ur::any_span& elements) {
  return elements.visit_writable(
      [](auto all) -> std::span<std::byte> { return std::as_writable_bytes(all); });
}

}  // namespace extension
