#pragma once

// Passes each packet, frame and event of the sessions to the part of the engine that handles it.

#include <usbrdma/protocol/lifecycle.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

class dispatcher final : public session_events, immovable {
 public:
  dispatcher(engine_host& host, engine_parts& parts, lifecycle& life)
      : host_(&host), parts_(&parts), lifecycle_(&life) {}

 private:
  /// The most bytes of control frames that may wait for room in the stream. More means that the
  /// peer provokes replies and does not acknowledge them.
  static constexpr std::size_t max_overflow = std::size_t{64} << 20;

  void on_frame(frame_kind kind, const_bytes body) {
    expect(lifecycle_->status() != lifecycle::state::peer_closed, "frame after the close");
    expect(parts_->stream.overflow() <= max_overflow, "count of unacknowledged frames");
    if (kind != frame_kind::message) wake();
    switch (kind) {
      case frame_kind::message: {
        const auto header = take<frame::message>(body, "message frame");
        return parts_->receives.on(header, body);
      }
      case frame_kind::accept: {
        const auto header = take<frame::accept>(body, "accept frame");
        return parts_->sends.on(header, body);
      }
      case frame_kind::offer: {
        const auto header = take<frame::offer>(body, "offer frame");
        return parts_->receives.on(header, body);
      }
      case frame_kind::note: take<frame::note>(body, "note frame"); return host_->on_note(body);
      case frame_kind::withdraw:
        return parts_->receives.on(take<frame::withdraw>(body, "withdraw frame"));
      case frame_kind::stopped:
        return parts_->receives.on(take<frame::stopped>(body, "stopped frame"));
      case frame_kind::blocked:
        return parts_->receives.on(take<frame::blocked>(body, "blocked frame"));
      case frame_kind::ready: return parts_->sends.on(take<frame::ready>(body, "ready frame"));
      case frame_kind::done: return parts_->sends.on(take<frame::done>(body, "done frame"));
      case frame_kind::stop: return parts_->sends.on(take<frame::stop>(body, "stop frame"));
      case frame_kind::credit: return parts_->sends.on(take<frame::credit>(body, "credit frame"));
      case frame_kind::want: return parts_->sends.on(take<frame::want>(body, "want frame"));
      case frame_kind::key: return parts_->one_sided.on(take<frame::key>(body, "key frame"));
      case frame_kind::revoke:
        return parts_->one_sided.on(take<frame::revoke>(body, "revoke frame"));
      case frame_kind::revoked:
        return parts_->grants.on(take<frame::revoked>(body, "revoked frame"));
      case frame_kind::close: return lifecycle_->on_peer_close();
    }
    expect(false, "frame kind");
  }

  auto frame_reader() {
    return [this](frame_kind kind, const_bytes body) { on_frame(kind, body); };
  }

  bytes destination(lane_session& from, const packet_header& header, std::size_t done) override {
    switch (header.kind) {
      case packet_kind::segment: return incoming_.place_for(header).subspan(done);
      case packet_kind::chunk: return parts_->receives.destination(header, done);
      case packet_kind::write: return parts_->grants.destination(header, done);
      case packet_kind::reply: return striper::destination(from, header, done);
      default: expect(false, "size of a packet without a payload"); return {};
    }
  }

  bool on_whole_segment(lane_session& from, const packet_header& header,
                        const_bytes payload) override {
    if (!incoming_.try_read(header, payload, frame_reader())) return false;
    parts_->stripes.note_segment_on(from);
    return true;
  }

  void on_packet(lane_session& from, const packet_header& header, bool kept) override {
    switch (header.kind) {
      case packet_kind::ack: return;
      case packet_kind::segment:
        parts_->stripes.note_segment_on(from);
        return incoming_.on_landed(header, frame_reader());
      case packet_kind::chunk:
      case packet_kind::placed: return parts_->receives.on_chunk(header, kept);
      case packet_kind::write: return grant_table::on_write(from, kept);
      case packet_kind::denied: return parts_->stripes.on_denied(from, header);
      case packet_kind::read: return parts_->grants.on_read(from, header);
      case packet_kind::reply: return parts_->stripes.on_reply(from, header);
      case packet_kind::fenced: return parts_->sessions.on_fenced_packet(from, header);
    }
  }

  void on_written(const packet& sent) override {
    if (sent.header.kind == packet_kind::segment) parts_->stream.on_written(sent.header.id);
  }

  void on_acknowledged(lane_session& over, const packet& sent) override {
    if (sent.header.kind == packet_kind::segment)
      return parts_->stream.on_acknowledged(sent.header.id);
    parts_->stripes.on_acknowledged(over, sent);
  }

  void on_direct_complete(lane_session& over, fragment& part) override {
    parts_->stripes.on_direct_complete(over, part);
  }

  void on_violation(const char* field) noexcept override {
    lifecycle_->end(errc::protocol_error, concat("it sent a bad ", field));
  }

  void on_failure(lane_session& which, const lane_failure& why) noexcept override {
    parts_->sessions.fail(which, why);
  }
  bool serves_writes() const noexcept override { return parts_->grants.serves_writes(); }
  void wake() noexcept override { host_->wake(); }

  void wake_lazily() noexcept override {
    parts_->stream.has_unsent() ? host_->wake() : host_->wake_lazily();
  }

  void on_session_up(lane_session& which) override {
    parts_->grants.on_session_up(which);
    host_->on_session_up(which);
  }

  void on_session_down(lane_session& which, const lane_failure& why) noexcept override {
    if (which.arrived() > 0) lifecycle_->peer().heard(which.last_heard());
    parts_->grants.on_session_down(which);
    host_->on_session_down(which, why);
  }

  void on_session_settled(lane_session& which, std::uint64_t count) override {
    parts_->stripes.on_session_settled(which, count);
  }

  engine_host* host_;
  engine_parts* parts_;
  lifecycle* lifecycle_;
  incoming_stream incoming_;
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
