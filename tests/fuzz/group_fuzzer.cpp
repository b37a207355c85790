// Bytes from another rank into the decoders of the bootstrap, the collectives and the heap.
#include <usbrdma/group/detail/bootstrap/rank_info.hpp>
#include <usbrdma/group/detail/bootstrap/root.hpp>
#include <usbrdma/group/detail/collectives/call.hpp>
#include <usbrdma/group/detail/heap/memory.hpp>
#include <usbrdma/group/detail/notice.hpp>

#include "fuzz/damage.hpp"

namespace usbrdma::inline USBRDMA_ABI::detail {
namespace {

using kind = bootstrap_message::kind;

void check_text(std::string_view text) {
  ensure(printable(text) == text, "a peer cannot forge a line of the log");
}

void check_error(const error& failure) {
  check_text(failure.what());
  ensure(failure.code() && failure.code() != errc::cancelled, "a peer cannot forge a stop request");
}

template <class T>
T take_value(fuzz::input& input) {
  T value{};
  std::ranges::copy(input.take(sizeof value), reinterpret_cast<std::byte*>(&value));
  return value;
}

void read_bootstrap_message(fuzz::input& input) {
  const std::string request = join_request{"job", 2, "name", "info"}.encode();
  const std::string data = damage(*bootstrap_message{kind::join, 1, 7, request}.encode(), input);
  const bootstrap_message message = bootstrap_message::decode(data);
  ensure(data.starts_with(*message.encode()), "a message is encoded as it came");
  check_error(message.failure());
  ensure(message.text.starts_with(join_request::decode(message.text).encode()),
         "a join request is encoded as it came");
}

/// Any order of messages, up to the abort after which rank 0 handles no more.
void run_root(fuzz::input& input) {
  const int size = 1 + static_cast<int>(input.below(3));
  bootstrap_root root(size);
  while (!input.empty()) {
    bootstrap_message message{static_cast<kind>(input.below(7)),
                              static_cast<int>(input.below(5)) - 1, input.below(4),
                              std::string(input.below(3), static_cast<char>(input.byte()))};
    if (message.what == kind::join && input.below(8) != 0) {
      message.text = join_request{"job", size, message.text, message.text}.encode();
    }
    const std::optional<bootstrap_message> reply = root.handle(message);
    if (!reply || reply->what == kind::claim_query) continue;
    if (reply->what == kind::abort) return check_error(reply->failure());
    ensure(reply->what == kind::round_result, "rank 0 sends only its own kinds of message");
    record_reader contributions(reply->text);
    for (int rank = 0; rank < size; ++rank) {
      ensure(!contributions.at_end(), "a round has a contribution from each rank");
      contributions.get_text("contribution");
    }
    ensure(contributions.at_end(), "a round has no other contribution");
  }
}

void read_rank_info(fuzz::input& input) {
  rank_info valid;
  valid.where = {"host", "host/1", "machine"};
  valid.subnets.resize(2);
  const rank_info info = rank_info::decode(damage(valid.encode(), input));
  check_text(info.where.host);
  check_text(info.where.name);
  ensure(info.subnets.size() <= max_subnets, "a rank's addresses are bounded");
  // Escaping can make a name longer than a rank may send.
  if (std::max(info.where.host.size(), info.where.name.size()) > 256) return;
  ensure(rank_info::decode(info.encode()).encode() == info.encode(), "rank info survives the wire");
}

void read_link(fuzz::input& input) {
  link_info valid;
  valid.lanes.resize(2);
  record_writer out;
  put_link(out, valid);
  record_reader in(damage(out.data(), input));
  const link_info link = get_link(in);
  ensure(link.rate >= 0 && link.round_trip.count() >= 0, "a link's figures are not negative");
  for (const lane_info& lane : link.lanes) {
    check_text(lane.name);
    check_text(lane.peer_name);
    ensure(lane.kind <= lane_kind::shm && lane.state <= lane_state::down, "enumerators are known");
  }
  put_link(out, link);  // A rank reports the figures that the other end of its link has measured.
}

void read_notice(fuzz::input& input) {
  const notice valid{3, group_failure{{errc::timed_out, "why"}, 1}};
  const notice received = notice::decode(damage(valid.encode(), input));
  if (received.failure) check_error(received.failure->cause);
  const std::string forwarded = received.encode();
  ensure(forwarded.size() <= notice::longest, "a forwarded notice fits the next rank's buffer");
  const notice next = notice::decode(forwarded);
  ensure(next.completed == received.completed && next.encode() == forwarded,
         "a notice is the same on every rank that it passes");
}

void read_signature(fuzz::input& input) {
  const std::string text = describe(take_value<signature>(input));
  check_text(text);
  ensure(!text.empty() && text.size() < 200, "any signature has a short description");
}

/// What `request` does to the one array of a heap, or false if it must be refused.
bool apply_to_model(const heap_request& request, const_bytes data, std::vector<std::byte>& array,
                    std::uint64_t& before) {
  const auto inside = [&array](heap_place place, std::size_t size) {
    return place.array == 1 && place.offset <= array.size() && place.offset + size <= array.size();
  };
  const std::size_t width = request.word_size;
  const bool atomic = request.atomic != heap_atomic::none;
  if (!data.empty() && !inside(request.data, data.size())) return false;
  if (atomic && (request.atomic > heap_atomic::compare_swap || (width != 4 && width != 8) ||
                 request.word.offset % width != 0 || !inside(request.word, width))) {
    return false;
  }
  if (!data.empty()) std::memcpy(&array[request.data.offset], data.data(), data.size());
  if (!atomic) return true;
  std::memcpy(&before, &array[request.word.offset], width);
  const bool expected = std::memcmp(&before, &request.expected, width) == 0;
  if (request.atomic == heap_atomic::compare_swap && !expected) return true;
  const std::uint64_t after = request.operand + (request.atomic == heap_atomic::add ? before : 0);
  std::memcpy(&array[request.word.offset], &after, width);
  return true;
}

void serve_heap(fuzz::input& input) {
  std::vector<std::byte> array(32, std::byte{1});
  std::vector<std::byte> model = array;
  heap_memory memory;
  memory.add(1, internal::make<region<std::byte>>(nullptr, bytes(array)));
  const heap_request valid{{1, 24}, {1, 24}, 5, 0x0101'0101'0101'0101, 0, heap_atomic::add, 8};
  const std::string message = damage(record_writer().put(valid).put(valid.expected).data(), input);
  fuzz::input parts(reinterpret_cast<const std::uint8_t*>(message.data()), message.size());
  const auto request = take_value<heap_request>(parts);
  const const_bytes data = parts.take();

  std::uint64_t before = 0;
  const bool allowed = apply_to_model(request, data, model, before);
  try {
    ensure(memory.apply(request, data) == before && allowed, "the heap replies as its model does");
  } catch (const error& refusal) {
    ensure(!allowed && refusal.code() == errc::protocol_error, "only a bad request is refused");
  }
  ensure(array == model, "a request changes what it names, and a refused one nothing");
}

void play(fuzz::input input) {
  constexpr std::array targets{
      read_bootstrap_message, run_root,  read_rank_info, read_link, read_notice,
      read_signature,         serve_heap};
  try {
    targets.at(input.below(targets.size()))(input);
  } catch (const error& refusal) {
    // Any other exception would get past the decoders' callers.
    check_error(refusal);
  }
}

}  // namespace
}  // namespace usbrdma::inline USBRDMA_ABI::detail

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  usbrdma::detail::play({data, size});
  return 0;
}
