#pragma once

// Writes and reads records and errors as they cross the wire.

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include <usbrdma/core/error.hpp>

// A record is fixed-size fields and counted strings, in order. A reader ignores what follows the
// fields that it knows, which is how later versions add some.
namespace usbrdma::inline USBRDMA_ABI::detail {

inline constexpr std::size_t longest_error_text = 4096;

inline std::string text_for_peer(const error& failure) {
  return printable(failure.what()).substr(0, longest_error_text);
}

/// The number of `failure`, for the headers of the handshake and the bootstrap. They are fixed for
/// all versions and hold only an `errc`, so an error of the system becomes `otherwise`.
inline std::int32_t errc_for_peer(const error& failure, errc otherwise) noexcept {
  return is_errc(failure.code()) ? failure.code().value() : static_cast<std::int32_t>(otherwise);
}

/// The error that a peer reports with the `errc` `number`. One that this version does not know is a
/// protocol error. The peer's `cancelled` becomes `peer_lost`, so that it is not mistaken for a
/// stop request on this side.
inline error error_from_peer(std::int32_t number, std::string_view text) {
  auto code = static_cast<errc>(number);
  if (error_category::describe(code) == nullptr) code = errc::protocol_error;
  return {code == errc::cancelled ? errc::peer_lost : code, printable(text)};
}

template <class T>
concept record_field = std::has_unique_object_representations_v<T> && !std::is_array_v<T>;

class record_writer {
 public:
  template <record_field T>
    requires(!std::is_convertible_v<T, std::string_view>)
  record_writer& put(const T& value) {
    data_.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }

  record_writer& put(std::string_view text) {
    put(static_cast<std::uint32_t>(text.size()));
    data_ += text;
    return *this;
  }

  record_writer& put(const error& failure) {
    put(static_cast<std::uint8_t>(is_errc(failure.code())));
    return put(std::int32_t{failure.code().value()}).put(text_for_peer(failure));
  }

  /// Adds the fields that another writer has encoded.
  void append(std::string_view fields) { data_ += fields; }

  void reserve(std::size_t size) { data_.reserve(size); }
  void clear() noexcept { data_.clear(); }
  const std::string& data() const noexcept { return data_; }

 private:
  std::string data_;
};

/// Each call names its field, and throws `errc::protocol_error` with that name.
class record_reader {
 public:
  explicit record_reader(std::string data) : data_(std::move(data)) {}

  template <record_field T>
    requires(!std::is_same_v<T, bool>)
  T get(const char* field) {
    T value{};
    std::memcpy(&value, take(sizeof value, field).data(), sizeof value);
    return value;
  }

  /// An integer or an enumerator, from zero to `most`.
  template <record_field T>
  T get(const char* field, T most) {
    const T value = get<T>(field);
    if (value < T{} || value > most) throw bad(field, "is out of range");
    return value;
  }

  std::string get_text(const char* field, std::size_t longest = 256) {
    const auto size = get<std::uint32_t>(field);
    if (size > longest) throw bad(field, "is too long");
    return std::string(take(size, field));
  }

  error get_error() {
    const bool has_errc = get<std::uint8_t>("error category") != 0;
    const auto number = get<std::int32_t>("error code");
    const std::string text = get_text("error text", data_.size());
    if (number == 0) throw bad("error code", "is zero");
    if (has_errc) return error_from_peer(number, text);
    return {std::error_code(number, std::system_category()), printable(text)};
  }

  /// True after the last field that an earlier version writes.
  bool at_end() const noexcept { return position_ == data_.size(); }

  const std::string& data() const noexcept { return data_; }

  static error bad(const char* field, const char* fault) {
    return {errc::protocol_error, concat("handshake field '", field, "' ", fault)};
  }

 private:
  std::string_view take(std::size_t size, const char* field) {
    if (size > data_.size() - position_) throw bad(field, "is cut short");
    position_ += size;
    return std::string_view(data_).substr(position_ - size, size);
  }

  std::string data_;
  std::size_t position_ = 0;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
