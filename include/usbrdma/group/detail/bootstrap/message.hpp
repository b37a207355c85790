#pragma once

// The messages of the bootstrap.

#include <cstdint>
#include <memory>
#include <string>

#include <usbrdma/core/detail/record.hpp>

namespace usbrdma::inline USBRDMA_ABI::detail {

/// The version of `bootstrap_message`. Ranks that differ in it cannot even fail together, so other
/// changes raise `group_version` instead.
inline constexpr std::uint32_t bootstrap_version = 1;

struct bootstrap_message {
  enum class kind : std::uint8_t {
    // Towards rank 0.
    join,          ///< `join_id` asks to be rank `number`. The text is a `join_request`.
    claim_reply,   ///< `join_id` answers a `claim_query`.
    rank_lost,     ///< `join_id` was lost.
    contribution,  ///< The text is what `join_id` contributes to this round.
    timeout,       ///< A rank's deadline has passed. The text is its timeout.
    rank_failed,   ///< A rank failed with the `errc` in `number`.
    // Away from rank 0.
    accepted,      ///< The join request has been forwarded.
    wrong_job,     ///< The sender belongs to another job.
    claim_query,   ///< Every process that claims rank `number` must reply.
    round_result,  ///< The text holds each rank's contribution to this round.
    abort,         ///< Joining has failed with the `errc` in `number`.
  };

  static constexpr std::size_t longest = std::size_t{256} << 20;

  static bootstrap_message decode(std::string data) {
    record_reader fields(std::move(data));
    const auto version = fields.get<std::uint32_t>("version");
    if (version != bootstrap_version) {
      throw error(errc::version_mismatch, concat("the peer forms groups by version ", version,
                                                 ", and this rank by version ", bootstrap_version,
                                                 ": run the same release of usbrdma on both"));
    }
    return {fields.get("kind", kind::abort), fields.get<std::int32_t>("number"),
            fields.get<std::uint64_t>("join id"), fields.get_text("text", longest)};
  }

  std::shared_ptr<const std::string> encode() const {
    record_writer fields;
    fields.put(bootstrap_version).put(what).put(number).put(join_id).put(text);
    return std::make_shared<const std::string>(fields.data());
  }

  static bootstrap_message of(kind what, const error& failure) {
    return {what, errc_for_peer(failure, errc::peer_lost), 0, text_for_peer(failure)};
  }

  error failure() const { return error_from_peer(number, text); }

  kind what{};
  std::int32_t number = 0;
  std::uint64_t join_id = 0;  ///< A random id for one attempt of one rank to join.
  std::string text;
};

struct join_request {
  static join_request decode(std::string data) {
    record_reader fields(std::move(data));
    return {fields.get_text("job", 2048), fields.get<std::int32_t>("size"), fields.get_text("name"),
            fields.get_text("contribution", 1 << 16)};
  }

  std::string encode() const {
    return record_writer().put(job).put(size).put(name).put(contribution).data();
  }

  std::string job;
  std::int32_t size = 0;
  std::string name;
  std::string contribution;  ///< For the first round.
};

}  // namespace usbrdma::inline USBRDMA_ABI::detail
