#pragma once

// Error codes, and the exception that a failed await throws.

#include <cerrno>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>

#include <usbrdma/core/detail/text.hpp>

namespace usbrdma::inline USBRDMA_ABI {

/// Why an operation failed. The numbers never change.
enum class errc {
  timed_out = 1,
  cancelled,            ///< A stop was requested, or this side closed the object.
  closed,               ///< The channel, queue or socket has been closed in good order.
  peer_lost,            ///< The peer died, was stopped, or cannot be reached.
  type_mismatch,        ///< The message holds another element type.
  message_too_long,     ///< The message does not fit the buffer.
  access_denied,        ///< No grant allows this read or write.
  collective_mismatch,  ///< Ranks disagree on the operation, type or count.
  invalid_argument,     ///< A malformed address, option or variable.
  out_of_range,         ///< A slice or transfer reaches beyond its memory.
  host_not_found,
  connection_refused,
  connection_reset,
  address_in_use,
  no_lane,                ///< None of the lanes that may carry data can be had.
  protocol_error,         ///< The peer sent something that the protocol forbids.
  version_mismatch,       ///< The peer, or a stored file, has a version that this one cannot read.
  authentication_failed,  ///< The two sides do not hold the same key.
  device_error,           ///< An RDMA device refused a call or failed a work request.
  not_supported,
  limit_exceeded,
  corrupt_data,    ///< Bytes do not match their hash.
  source_changed,  ///< A file changed while it was being copied.
};

namespace detail {

class error_category final : public std::error_category {
 public:
  static constexpr const char* category_name = "usbrdma";

  const char* name() const noexcept override { return category_name; }

  std::string message(int value) const override {
    const char* text = describe(static_cast<errc>(value));
    return text != nullptr ? text : "unknown error";
  }

  /// Null if `code` is none of the enumerators.
  static const char* describe(errc code) noexcept {
    switch (code) {
      case errc::timed_out: return "timed out";
      case errc::cancelled: return "cancelled";
      case errc::closed: return "closed";
      case errc::peer_lost: return "peer lost";
      case errc::type_mismatch: return "type mismatch";
      case errc::message_too_long: return "message too long";
      case errc::access_denied: return "access denied";
      case errc::collective_mismatch: return "collective mismatch";
      case errc::invalid_argument: return "invalid argument";
      case errc::out_of_range: return "out of range";
      case errc::host_not_found: return "host not found";
      case errc::connection_refused: return "connection refused";
      case errc::connection_reset: return "connection reset";
      case errc::address_in_use: return "address in use";
      case errc::no_lane: return "no usable lane";
      case errc::protocol_error: return "protocol error";
      case errc::version_mismatch: return "version mismatch";
      case errc::authentication_failed: return "authentication failed";
      case errc::device_error: return "device error";
      case errc::not_supported: return "not supported";
      case errc::limit_exceeded: return "limit exceeded";
      case errc::corrupt_data: return "corrupt data";
      case errc::source_changed: return "source changed";
    }
    return nullptr;
  }

  std::error_condition default_error_condition(int value) const noexcept override {
    switch (static_cast<errc>(value)) {
      case errc::timed_out: return std::errc::timed_out;
      case errc::cancelled: return std::errc::operation_canceled;
      case errc::invalid_argument: return std::errc::invalid_argument;
      case errc::connection_refused: return std::errc::connection_refused;
      case errc::connection_reset: return std::errc::connection_reset;
      case errc::address_in_use: return std::errc::address_in_use;
      default: return {value, *this};
    }
  }
};

/// The category is never destroyed, because another thread's loop may fail while the process exits.
union error_category_storage {
  constexpr error_category_storage() : category() {}
  ~error_category_storage() {}

  error_category category;
};

// `std::error_code` compares categories by address. Default visibility lets the dynamic linker give
// one address to shared libraries that are built with hidden visibility.
[[gnu::visibility("default")]] inline constinit error_category_storage the_error_category;

/// Whether `code` holds an `errc`. The name decides, because a version script or RTLD_LOCAL can
/// still leave a shared library with a category of its own.
inline bool is_errc(const std::error_code& code) noexcept {
  return std::string_view(code.category().name()) == error_category::category_name;
}

}  // namespace detail

inline std::error_code make_error_code(errc code) noexcept {
  return {static_cast<int>(code), detail::the_error_category.category};
}

/// Compares correctly whichever shared library made `code`, and however that was linked.
inline bool operator==(const std::error_code& code, errc wanted) noexcept {
  return code.value() == static_cast<int>(wanted) && detail::is_errc(code);
}

/// What a failed await throws. `code()` compares with `errc`, or with `std::errc` where the system
/// refused for a reason of its own. `what()` names the peer, the step and, if there is one, the
/// remedy.
class error : public std::system_error {
 public:
  [[gnu::cold, gnu::noinline]] error(std::error_code code, const std::string& what)
      : std::system_error(code), what_(what) {}
  [[gnu::cold, gnu::noinline]] error(errc code, const std::string& what)
      : error(make_error_code(code), what) {}

  const char* what() const noexcept override { return what_.what(); }

 private:
  std::runtime_error what_;  // A string that can be copied without throwing.
};

}  // namespace usbrdma::inline USBRDMA_ABI

template <>
struct std::is_error_code_enum<usbrdma::errc> : std::true_type {};

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The error for a system call that failed with `number` during `step`.
[[gnu::cold]] inline error system_failure(int number, std::string_view step) {
  std::error_code code(number, std::system_category());
  const std::string what = concat(step, ": ", code.message());
  if (number == ECONNREFUSED) code = errc::connection_refused;
  if (number == ECONNRESET || number == EPIPE) code = errc::connection_reset;
  if (number == EADDRINUSE) code = errc::address_in_use;
  if (number == ETIMEDOUT) code = errc::timed_out;
  return {code, what};
}

/// Passes on the result of a system call, unless it is negative.
template <std::signed_integral T>
T check(T result, const char* step) {
  if (result < 0) throw system_failure(errno, step);
  return result;
}

inline constexpr std::string_view cancelled_suffix = ": cancelled";

[[gnu::cold]] inline error cancellation(std::string_view step) {
  return {errc::cancelled, concat(step, cancelled_suffix)};
}

}  // namespace usbrdma::inline USBRDMA_ABI::detail
