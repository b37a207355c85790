#pragma once

// The protocol of `sync`, `serve` and `pull`.
//
// Control messages steer a transfer. Each starts with the version and its kind, and a store may
// send a `failure` in place of any other. Contents move a chunk at a time: the receiver asks for
// one and says what it holds in that place, the sender answers with the right hash, and the bytes
// follow unless the receiver holds them. So nothing has to be hashed before the first byte moves.

#include <array>
#include <chrono>
#include <optional>
#include <string>

#include <usbrdma/channel/channel.hpp>
#include <usbrdma/core/detail/record.hpp>
#include <usbrdma/core/result.hpp>
#include <usbrdma/io/timeout.hpp>
#include <usbrdma/models/detail/exclusions.hpp>
#include <usbrdma/models/detail/manifest.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail::weights {

inline constexpr std::uint32_t protocol_version = 1;

enum class message_kind : std::uint8_t {
  open,      ///< To a store: an `open_request`.
  list,      ///< A manifest.
  finished,  ///< The sender, and every rank behind it in the tree, has finished a step.
  failure,   ///< An error, and where it occurred.
};

struct chunk_request {
  chunk extent;
  /// Hashes of what the receiver has in that place. Unused ones are zero.
  std::array<digest, 2> held{};

  bool needs(digest right) const { return extent.size > 0 && held[0] != right && held[1] != right; }
};

inline constexpr tag control_tag{0};
/// A store serves chunks in any order, so all requests to it use one tag. A request to a relay uses
/// the tag of its chunk.
inline constexpr tag store_tag{1};

inline tag tag_of(chunk extent) { return tag{extent.id | std::uint64_t{1} << 63}; }

inline record_writer start_message(message_kind kind) {
  record_writer out;
  out.put(protocol_version).put(kind);
  return out;
}

/// Reads what `start_message` wrote.
inline message_kind read_kind(record_reader& in) {
  const auto version = in.get<std::uint32_t>("version");
  if (version == protocol_version) return in.get("message kind", message_kind::failure);
  throw error(errc::version_mismatch, concat("it has version ", version, " of the model protocol",
                                             ", and this side has version ", protocol_version));
}

/// A store of the first release reads only the name.
struct open_request {
  explicit open_request(std::string model) : name(std::move(model)) {}

  static open_request read(record_reader& in) {
    open_request request(in.get_text("model name", PATH_MAX));
    if (in.at_end()) return request;
    request.is_listing = in.get<std::uint8_t>("purpose", 1) != 0;
    request.excluded = exclusions::read(in);
    return request;
  }

  record_writer message() const {
    record_writer out = start_message(message_kind::open);
    out.put(model_name(name)).put(static_cast<std::uint8_t>(is_listing));
    excluded.write(out);
    return out;
  }

  std::string name;
  /// The client wants only the names, and those that cannot be served are no failure.
  bool is_listing = false;
  exclusions excluded;
};

inline record_writer list_message(const manifest& list) {
  record_writer out = start_message(message_kind::list);
  list.write(out);
  list.write_extension(out);
  return out;
}

inline manifest read_list(record_reader& in) {
  manifest list = manifest::read(in);
  if (!in.at_end()) list.read_extension(in);
  return list;
}

/// The other end of a transfer.
class peer {
 public:
  /// `name` is what errors call it.
  peer(channel& wire, std::string name) : wire_(&wire), name_(std::move(name)) {}

  channel& wire() const noexcept { return *wire_; }
  const std::string& name() const noexcept { return name_; }

  /// The failure that the peer has reported, if any.
  const std::optional<error>& reported() const noexcept { return reported_; }

  /// `fields` begins with `start_message`, and lives until the await ends.
  task<> send_message(const record_writer& fields) {
    co_await wire_->send(std::as_bytes(std::span(fields.data())), control_tag);
  }

  /// Receives a control message, and yields what `parse` makes of its fields. If the peer reports a
  /// failure instead, throws that.
  template <std::invocable<record_reader&> Parse>
  task<std::invoke_result_t<Parse, record_reader&>> receive_message(message_kind expected,
                                                                    Parse parse) {
    const std::size_t size = co_await wire_->probe(control_tag);
    if (size > (expected == message_kind::list ? manifest::max_encoded_size : max_message_size)) {
      throw error(errc::protocol_error,
                  concat(name_, " sent an oversized message of ", size, " bytes"));
    }
    std::string text(size, '\0');
    co_await wire_->recv(std::as_writable_bytes(std::span(text)), control_tag);
    record_reader in(std::move(text));
    try {
      const message_kind kind = read_kind(in);
      if (kind == expected && kind != message_kind::failure) co_return parse(in);
      if (kind != message_kind::failure) throw record_reader::bad("message kind", "is out of turn");
      reported_ = in.get_error();
    } catch (const error& fault) {
      throw error(fault.code(), concat("refused a message from ", name_, ": ", fault.what()));
    }
    throw error(*reported_);
  }

  task<> receive_message(message_kind expected) {
    return receive_message(expected, [](record_reader&) {});
  }

  /// Tries to tell the peer why the transfer has failed.
  task<> send_failure(std::error_code code, std::string what) {
    record_writer fields = start_message(message_kind::failure);
    fields.put(error(code, what));
    // A peer that cannot be told learns of it when the channel ends.
    static_cast<void>(
        co_await attempt(with_timeout(send_message(fields), std::chrono::seconds(5))));
  }

  /// Receives the bytes that follow a hash.
  task<> receive(chunk extent, bytes into) {
    const std::size_t size = co_await wire_->recv(into.first(extent.size), tag_of(extent));
    if (size == extent.size) co_return;
    throw error(errc::protocol_error,
                concat(name_, " sent a truncated chunk: ", size, " of ", extent.size, " bytes"));
  }

  error corruption(chunk extent, const manifest& list) const {
    return {errc::corrupt_data,
            concat("the bytes from ", name_, " at offset ", extent.offset, " of ",
                   quote(list.entries[extent.file].name),
                   " do not match their hash. Check the link, and the memory at both ends.")};
  }

 private:
  static constexpr std::size_t max_message_size = 32 << 10;

  channel* wire_;
  std::string name_;
  std::optional<error> reported_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights
