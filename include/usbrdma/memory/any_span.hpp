#pragma once

// `any_span` and `data_type`: buffers whose element type is chosen at run time.

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include <usbrdma/core/error.hpp>
#include <usbrdma/memory/element.hpp>

namespace usbrdma::inline USBRDMA_ABI {

/// Each is the same to a peer as the C++ type of that name.
enum class data_type : std::uint8_t {
  byte,
  boolean,
  int8,
  uint8,
  int16,
  uint16,
  int32,
  uint32,
  int64,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
};

namespace detail {

/// Calls `function` with the `std::type_identity` of `type`.
template <class Function>
decltype(auto) with_type(data_type type, Function&& function) {
  switch (type) {
    case data_type::byte: return function(std::type_identity<std::byte>());
    case data_type::boolean: return function(std::type_identity<bool>());
    case data_type::int8: return function(std::type_identity<std::int8_t>());
    case data_type::uint8: return function(std::type_identity<std::uint8_t>());
    case data_type::int16: return function(std::type_identity<std::int16_t>());
    case data_type::uint16: return function(std::type_identity<std::uint16_t>());
    case data_type::int32: return function(std::type_identity<std::int32_t>());
    case data_type::uint32: return function(std::type_identity<std::uint32_t>());
    case data_type::int64: return function(std::type_identity<std::int64_t>());
    case data_type::uint64: return function(std::type_identity<std::uint64_t>());
    case data_type::float16: return function(std::type_identity<f16>());
    case data_type::bfloat16: return function(std::type_identity<bf16>());
    case data_type::float32: return function(std::type_identity<float>());
    case data_type::float64: return function(std::type_identity<double>());
  }
  throw error(errc::invalid_argument,
              concat(static_cast<int>(type), " is not a value of usbrdma::data_type"));
}

}  // namespace detail

/// A view of elements whose type is known only at run time. Collectives take it in place of a typed
/// buffer, and `visit` makes it one for anything else.
class any_span {
 public:
  /// Empty, and of bytes.
  any_span() = default;

  /// Throws `errc::invalid_argument` unless `data` is aligned for `type`.
  any_span(void* data, std::size_t count, data_type type)
      : any_span(static_cast<const void*>(data), count, type) {
    is_writable_ = true;
  }

  /// The same, for reading only.
  any_span(const void* data, std::size_t count, data_type type)
      : data_(static_cast<const std::byte*>(data)),
        size_(count),
        type_(type),
        element_size_(detail::with_type(
            type, []<class T>(std::type_identity<T>) { return std::uint8_t{sizeof(T)}; })),
        is_writable_(false) {
    if (count == 0 || reinterpret_cast<std::uintptr_t>(data) % element_size_ == 0) return;
    throw error(errc::invalid_argument, detail::concat("the buffer is not aligned for elements of ",
                                                       int{element_size_}, " bytes"));
  }

  data_type type() const noexcept { return type_; }
  std::size_t size() const noexcept { return size_; }
  bool is_writable() const noexcept { return is_writable_; }
  std::span<const std::byte> bytes() const noexcept { return {data_, size_ * element_size_}; }

  /// `count` elements from `offset`. Throws `errc::out_of_range`.
  any_span slice(std::size_t offset, std::size_t count) const {
    detail::check_slice(offset, count, size_);
    any_span part = *this;
    part.data_ += offset * element_size_;
    part.size_ = count;
    return part;
  }

  /// Calls `function` with a `std::span<const T>`. It must return one type for every `T`.
  template <class Function>
  decltype(auto) visit(Function&& function) const {
    return detail::with_type(type_, [&]<class T>(std::type_identity<T>) -> decltype(auto) {
      return function(std::span(reinterpret_cast<const T*>(data_), size_));
    });
  }

  /// The same with a `std::span<T>`. Throws `errc::invalid_argument` if it is for reading only.
  template <class Function>
  decltype(auto) visit_writable(Function&& function) const {
    if (!is_writable_) throw error(errc::invalid_argument, "the buffer is read-only");
    return detail::with_type(type_, [&]<class T>(std::type_identity<T>) -> decltype(auto) {
      return function(std::span(reinterpret_cast<T*>(detail::unconst(bytes()).data()), size_));
    });
  }

 private:
  const std::byte* data_ = nullptr;
  std::size_t size_ = 0;
  data_type type_ = data_type::byte;
  std::uint8_t element_size_ = 1;
  bool is_writable_ = true;
};

template <>
inline constexpr bool detail::is_pointer_or_view<any_span> = true;

}  // namespace usbrdma::inline USBRDMA_ABI
