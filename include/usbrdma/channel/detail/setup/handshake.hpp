#pragma once

// How every connection of a channel begins, whether it opens the channel, adds a lane or carries
// heartbeats: an introduction each way, then a request and a reply, both signed if there is a key.

#include <array>
#include <optional>
#include <string>
#include <vector>

#include <usbrdma/channel/detail/settings.hpp>
#include <usbrdma/channel/detail/setup/connection_view.hpp>
#include <usbrdma/io/detail/net/packet_size.hpp>
#include <usbrdma/lanes/record_socket.hpp>
#include <usbrdma/protocol/wire.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

enum class purpose : std::uint8_t { open, lane, heartbeat };

/// What a later connection presents to join a channel. The accepting side picks it at random, once
/// for the whole channel.
struct session_token {
  std::uint64_t channel = 0;
  std::array<std::uint64_t, 2> secret{};

  bool has_same_secret(const session_token& other) const noexcept {
    return ((secret[0] ^ other.secret[0]) | (secret[1] ^ other.secret[1])) == 0;
  }
};

/// What each side says of itself when a channel opens.
struct identity {
  std::string id;
  std::chrono::milliseconds peer_timeout;

  void write(record_writer& record) const {
    record.put(id).put(static_cast<std::uint32_t>(peer_timeout.count()));
  }

  static identity read(record_reader& record) {
    identity peer{record.get_text("id", max_id_size), {}};
    peer.peer_timeout = std::chrono::milliseconds(record.get<std::uint32_t>("peer timeout"));
    if (peer.peer_timeout < min_peer_timeout || peer.peer_timeout > max_peer_timeout) {
      throw record_reader::bad("peer timeout", "is out of range");
    }
    return peer;
  }
};

inline void write_endpoint(record_writer& record, const endpoint& end) {
  record.put(end.kind).put(end.name).put(end.index).put(end.wire).put(end.details);
}

inline endpoint read_endpoint(record_reader& record) {
  endpoint end;
  end.kind = record.get<lane_kind>("lane kind");
  end.name = printable(record.get_text("endpoint name"));
  end.index = record.get<std::uint32_t>("endpoint index");
  end.wire = record.get_text("wire");
  end.details = record.get_text("endpoint details", 1024);
  return end;
}

inline constexpr std::uint16_t max_endpoints = 128;

/// Encodes as many endpoints as fit in a `note` frame.
[[gnu::cold]] inline std::string encode_endpoints(const std::vector<endpoint>& ends) {
  record_writer list;
  std::uint16_t count = 0;
  for (const endpoint& end : ends) {
    if (count == max_endpoints || list.data().size() + 2048 > limits::eager_message) break;
    write_endpoint(list, end);
    ++count;
  }
  return record_writer().put(count).data() + list.data();
}

/// Leaves out the kinds that a later version has and this one lacks.
[[gnu::cold]] inline std::vector<endpoint> decode_endpoints(record_reader& list) {
  std::vector<endpoint> ends(list.get<std::uint16_t>("count of endpoints", max_endpoints));
  for (endpoint& end : ends) end = read_endpoint(list);
  std::erase_if(ends, [](const endpoint& end) { return end.kind > last_lane_kind; });
  return ends;
}

class handshake {
 public:
  /// How an introduction begins.
  static constexpr std::array<char, 8> magic{'u', 's', 'b', 'r', 'd', 'm', 'a', '\n'};

  handshake(shared_socket socket, std::shared_ptr<const authenticator> key)
      : records_(std::move(socket)), key_(std::move(key)) {}

  record_socket& records() noexcept { return records_; }

  /// The bits of `feature` that both sides have. Known once the request has crossed.
  std::uint64_t features() const noexcept { return features_; }

  /// Known once the other side's request or reply has come.
  tcp_path path() const noexcept { return path_; }

  /// The start of the connecting side's half. Once it ends, a full packet has crossed each way.
  [[gnu::cold]] task<> introduce() {
    view_.emplace(records_.socket()->get("connect"));
    const record_writer ours = introduction();
    co_await records_.send(ours);
    record_reader theirs = co_await records_.receive();
    read_introduction(theirs);
    transcript_.put(ours.data()).put(theirs.data());
    is_introduced_ = true;
  }

  /// The connecting side's half, or the rest of it. Yields the reply.
  [[gnu::cold]] task<record_reader> send_request(std::string request) {
    if (!is_introduced_) co_await introduce();
    const record_writer signed_request = sign("request", request);
    co_await records_.send(signed_request);
    record_reader reply = co_await records_.receive();
    co_return verify("reply", reply);
  }

  /// The accepting side's first half. Yields the request.
  [[gnu::cold]] task<record_reader> receive_request() {
    record_reader theirs = co_await records_.receive();
    co_return co_await receive_request_after(std::move(theirs));
  }

  /// The same, for a caller that has received the first record itself.
  [[gnu::cold]] task<record_reader> receive_request_after(record_reader theirs) {
    view_.emplace(records_.socket()->get("accept"));
    read_introduction(theirs);
    const record_writer ours = introduction();
    co_await records_.send(ours);
    transcript_.put(theirs.data()).put(ours.data());
    record_reader request = co_await records_.receive();
    co_return verify("request", request);
  }

  task<> reply(const record_writer& body) { return records_.send(sign("reply", body.data())); }

 private:
  record_writer introduction() const {
    record_writer record;
    record.put(magic).put(wire_version).put(feature::all);
    record.put(static_cast<std::uint8_t>(key_ ? 1 : 0));
    record.put(random_value<std::array<std::uint64_t, 4>>());
    // Fill a packet, so that no handshake succeeds on a path that drops the large ones.
    const std::optional<packet_sizes> sizes = packet_sizes_of(records_.socket()->get("handshake"));
    const std::size_t used =
        record_socket::head_size + record.data().size() + sizeof(std::uint32_t);
    if (sizes && sizes->payload > used) record.put(std::string(sizes->payload - used, '\0'));
    return record;
  }

  // The accepting side sends these errors to its peer, so their texts must suit either end.
  void read_introduction(record_reader& theirs) {
    if (theirs.get<std::array<char, 8>>("magic") != magic)
      throw record_reader::bad("magic", "is not usbrdma's");
    const auto version = theirs.get<std::uint16_t>("version");
    if (version != wire_version) {
      throw error(errc::version_mismatch,
                  concat("wire version ", version, " cannot talk to version ", wire_version,
                         ". Upgrade usbrdma on the older side"));
    }
    features_ = theirs.get<std::uint64_t>("features") & feature::all;
    if ((theirs.get<std::uint8_t>("key flag", 1) != 0) != (key_ != nullptr)) {
      throw error(errc::authentication_failed,
                  "only one side has a key. Give both the same key file");
    }
    theirs.get<std::array<std::uint64_t, 4>>("nonce");
  }

  record_writer sign(std::string_view step, std::string_view body) {
    transcript_.put(step).put(body);
    record_writer record;
    record.put(body).put(key_ ? key_->sign(transcript()) : authenticator::proof{});
    view_->write(record);
    return record;
  }

  record_reader verify(std::string_view step, record_reader& record) {
    std::string body = record.get_text("body", record_socket::max_record);
    const auto proof = record.get<authenticator::proof>("proof");
    transcript_.put(step).put(body);
    if (key_ && !key_->verify(transcript(), proof)) {
      throw error(errc::authentication_failed,
                  "the keys differ. Give both sides the same key file");
    }
    path_ = view_->compare(record);
    return record_reader(std::move(body));
  }

  const_bytes transcript() const { return std::as_bytes(std::span(transcript_.data())); }

  record_socket records_;
  std::shared_ptr<const authenticator> key_;
  record_writer transcript_;
  std::optional<connection_view> view_;
  tcp_path path_ = tcp_path::direct;
  std::uint64_t features_ = 0;
  bool is_introduced_ = false;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
