// Bytes from a store, a client or a cache into the decoders of the model protocol.
#include <usbrdma/models/detail/cache_entry.hpp>
#include <usbrdma/models/detail/catalogue.hpp>
#include <usbrdma/models/detail/missing_shards.hpp>
#include <usbrdma/models/detail/peer.hpp>

#include "fuzz/damage.hpp"

namespace usbrdma::inline USBRDMA_ABI::detail::weights {
namespace {

void check_error(const error& failure) {
  ensure(printable(failure.what()) == failure.what(), "a peer cannot forge a line of the log");
  ensure(failure.code() && failure.code() != errc::cancelled, "a peer cannot forge a stop request");
}

manifest folder() {
  return {"",
          {{"ab", entry_kind::folder, 0, 1},
           {"ab/cd", entry_kind::file, (2 * chunk_size) + 5, 2},
           {"ef", entry_kind::program, 0, 3},
           {"gh", entry_kind::program, 0, 3, alias_of{2, link_kind::symbolic}}},
          "org/name"};
}

manifest shards() {
  return {"m-00002-of-00002.gguf",
          {{"m-00001-of-00002.gguf", entry_kind::file, 9, 1},
           {"m-00002-of-00002.gguf", entry_kind::file, 9, 2}}};
}

std::string encoded(const manifest& list) {
  record_writer out;
  list.write(out);
  list.write_extension(out);
  return out.data();
}

void check_name(const std::string& name) {
  const fs::path path = fs::path("/top") / name;
  ensure(path.native().starts_with("/top/") && path.has_filename() &&
             path.lexically_normal().native() == path.native() && name.find('\0') == name.npos,
         "a name stays inside its folder, and has one spelling");
  const fs::path part = partial_path(path);
  ensure(part.parent_path() == path.parent_path() && !is_plain_name(part.filename().native()),
         "a part file lies beside its file, under a name that no model can have");
}

void check_manifest(const manifest& list) {
  std::uint64_t room = manifest::max_bytes;
  for (const entry& each : list.entries) {
    check_name(each.name);
    ensure(list.find(each.name) == &each, "names are sorted and unique");
    ensure(each.size <= room, "the sizes have a bounded sum");
    room -= each.size;
    const entry* file = &each;
    for (unsigned depth = list.depth_of(each); depth > 0 && file->alias; --depth) {
      file = &list.entries.at(file->alias->file);
    }
    ensure(!file->alias && file->size == each.size, "an alias leads to contents of its size");
  }
  ensure(list.is_folder() || list.find(list.named_file) != nullptr, "the named file is listed");
  ensure(hugging_face::folder_of(list.hub_id).find('/') == std::string::npos,
         "a model's id names one folder");
  for (const auto& [name, model] : catalogue::of(list))
    ensure(model.files > 0, "a model has files");
  chunk_cursor chunks(list);
  for (int count = 0; count < 8; ++count) {
    const std::optional<chunk> next = chunks.next();
    if (!next) break;
    try {
      check_range(*next, list);
    } catch (const error&) {
      panic("a store refuses a chunk of its own model");
    }
  }
}

void read_manifest(fuzz::input& input) {
  const std::string valid = encoded(input.below(2) == 0 ? folder() : shards());
  record_reader in(damage(valid, input));
  const manifest list = read_list(in);
  record_writer again;
  list.write(again);
  ensure(in.data().starts_with(again.data()), "a manifest is encoded as it came");
  check_manifest(list);
}

void read_model_name(fuzz::input& input) {
  const std::string name = model_name(damage("./ab//cd/", input));
  if (name != ".") check_name(name);
  ensure(model_name(name) == name, "a model has one name");
}

void read_open_request(fuzz::input& input) {
  open_request valid("ab");
  valid.excluded = exclusions({"*.bin", "/a/[bc]/"});
  record_reader in(damage(valid.message().data(), input));
  read_kind(in);
  static_cast<void>(open_request::read(in).excluded.match("ab/cd", input.below(2) == 0));
}

void read_weight_map(fuzz::input& input) {
  const std::string text =
      damage(R"({"weight_map": {"a": "b\u00fc", "c\"": "\ud83e\udd99"}})", input);
  for (const std::string& name : weight_map_reader(text).files()) {
    ensure(name.size() < text.size(), "a name comes from the index");
  }
}

void read_chunk_request(fuzz::input& input) {
  const chunk valid{0, 2 * chunk_size, 1, 5};
  record_reader in(damage(record_writer().put(valid).data(), input));
  const auto extent = in.get<chunk>("extent");
  const manifest list = folder();
  check_range(extent, list);
  const entry& file = list.entries.at(extent.file);
  ensure(
      !file.is_folder() && extent.offset <= file.size && extent.offset + extent.size <= file.size,
      "a store reads only inside a file");
  ensure((extent.offset % chunk_size) + extent.size <= chunk_size,
         "a read fits the store's buffer");
}

void read_failure(fuzz::input& input) {
  const error valid = system_failure(ENOENT, "open");
  record_reader in(damage(start_message(message_kind::failure).put(valid).data(), input));
  ensure(read_kind(in) <= message_kind::failure, "a message's kind is known");
  const error failure = in.get_error();
  check_error(failure);
  const error again = record_reader(record_writer().put(failure).data()).get_error();
  ensure(again.code() == failure.code() && again.what() == text_for_peer(failure),
         "an error survives the wire");
}

void read_cache_record(fuzz::input& input) {
  const std::string valid =
      cache_record{"store:1", folder(), {1, 2}, "ab", exclusions({"*"})}.encode();
  const std::size_t checksum_at = cache_record::magic.size() + sizeof cache_record::version;
  const bool forged = input.below(2) == 0;
  std::string text = damage(valid, input);
  if (forged && text.size() >= checksum_at + sizeof(digest)) {
    const digest checksum = digest_of(std::string_view(text).substr(checksum_at + sizeof(digest)));
    std::memcpy(&text[checksum_at], &checksum, sizeof checksum);
  }
  const std::optional<cache_record> record = cache_record::decode(text, "record");
  ensure(record || text != valid, "a whole record is read");
  if (!record) return;
  check_manifest(record->list);
  const std::optional<cache_record> again = cache_record::decode(record->encode(), "record");
  ensure(
      again && again->encode() == record->encode() && again->list.entries == record->list.entries,
      "a record survives being written again");
}

void play(fuzz::input input) {
  constexpr std::array targets{read_manifest,  read_model_name,   read_chunk_request,
                               read_failure,   read_cache_record, read_open_request,
                               read_weight_map};
  try {
    targets.at(input.below(targets.size()))(input);
  } catch (const error& refusal) {
    // Any other exception would get past the decoders' callers.
    check_error(refusal);
  }
}

}  // namespace
}  // namespace usbrdma::inline USBRDMA_ABI::detail::weights

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  usbrdma::detail::weights::play({data, size});
  return 0;
}
