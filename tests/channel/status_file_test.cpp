// The status file's limits, and what its reader makes of a writer that stops or lies.

#include <sys/mman.h>

#include <deque>

#include <usbrdma/channel/detail/status/process_folder.hpp>
#include <usbrdma/channel/detail/status/table.hpp>

#include "channel/status.hpp"

namespace {

using ur::detail::status_slot;
using ur::detail::status_table;
namespace status_format = ur::detail::status_format;

/// A memfd that is named as a status file of this process.
class forged_status {
 public:
  forged_status() : forged_status("1") {}

  explicit forged_status(const std::string& version) {
    const std::string name = ur::detail::concat("usbrdma-status:", version, ":", ::getpid());
    file_ = ur::detail::descriptor(::memfd_create(name.c_str(), MFD_CLOEXEC));
    REQUIRE(file_);
  }

  void put_bytes(std::size_t index, const void* slot) const {
    const auto offset = static_cast<off_t>(index * sizeof(status_slot));
    REQUIRE(::pwrite(file_.get(), slot, sizeof(status_slot), offset) == sizeof(status_slot));
  }

  void put(std::size_t index, std::string_view record) const {
    status_slot slot{};
    slot.write(1, record);
    put_bytes(index, &slot);
  }

  ur::detail::descriptor duplicate() const { return ur::detail::descriptor(::dup(file_.get())); }

  void resize(off_t size) const { REQUIRE(::ftruncate(file_.get(), size) == 0); }

 private:
  ur::detail::descriptor file_;
};

std::string channel_record(const std::string& id) {
  ur::detail::record_writer record;
  record.put(status_format::channel_figures{}).put(id).put("peer").put("address");
  record.put(std::uint8_t{1}).put(status_format::lane_figures{}).put("tcp:lo").put("lo");
  return record.put(std::uint8_t{0}).put(std::uint32_t{0}).data();
}

std::string summary_record() {
  ur::detail::record_writer record;
  record.put(std::uint32_t{0}).put(std::uint8_t{1}).put(status_format::event_figures{});
  return record.put("peer").put("tcp:lo").put("reason").data();
}

status_table& status_table_of(ur::context& ctx) {
  return ur::detail::loop_of(ctx).service<status_table>();
}

void publish_as(status_table& table, const status_table::entry& channel,
                const std::string& record) {
  table.begin_record().append(record);
  table.publish_record(*channel.slot);
}

}  // namespace

TEST_CASE("a status writer that stops at any byte leaves a whole record readable") {
  status_slot before{};
  std::string old_record;
  for (const std::uint64_t sequence : {1, 2, 3}) {
    const std::string new_record(100 - (sequence * 11), static_cast<char>('a' + sequence));
    status_slot after = before;
    after.write(sequence, new_record);
    const auto target = std::as_bytes(std::span(&after, 1));
    for (const bool forwards : {true, false}) {
      status_slot torn = before;
      const auto bytes = std::as_writable_bytes(std::span(&torn, 1));
      for (std::size_t step = 0; step < bytes.size(); ++step) {
        const std::size_t at = forwards ? step : bytes.size() - 1 - step;
        if (std::exchange(bytes[at], target[at]) == target[at]) continue;
        const std::string seen(torn.read().value_or("neither copy is whole"));
        REQUIRE((seen == old_record || seen == new_record));
      }
      CHECK(torn.read() == new_record);
    }
    before = after;
    old_record = new_record;
  }
}

TEST_CASE("status shows 1,024 channels of a context, counts the others, and uses slots again") {
  ur::context ctx;
  status_table& table = status_table_of(ctx);
  std::deque<status_table::entry> channels;
  for (int index = 0; index < 1030; ++index) {
    channels.push_back(table.add_channel());
    if (channels.back().slot) publish_as(table, channels.back(), channel_record("early"));
  }
  CHECK(test::own_status().channels.size() == 1024);
  CHECK(test::own_status().channels_omitted == 6);

  table.remove_channel(channels.back());
  CHECK(!table.find_slot(channels.at(1024)));
  table.remove_channel(channels.front());
  CHECK(test::own_status().channels.size() == 1023);
  REQUIRE(table.find_slot(channels.at(1024)));
  publish_as(table, channels.at(1024), channel_record("late"));
  CHECK(test::status_of_side("late").lanes.size() == 1);
  CHECK(test::own_status().channels_omitted == 4);
}

TEST_CASE("status keeps the last 16 events, or as many of them as fit") {
  ur::context ctx;
  status_table& table = status_table_of(ctx);
  for (int index = 0; index < 40; ++index)
    table.add_event("peer", "lane", ur::lane_state::down, std::to_string(index));
  REQUIRE(test::own_status().events.size() == 16);
  CHECK(test::own_status().events.front().reason == "24");

  const std::string long_text(5000, 'x');
  for (int index = 0; index < 10; ++index)
    table.add_event(long_text, long_text, ur::lane_state::up, std::to_string(index) + long_text);
  CHECK(test::own_status().problem == "");
  CHECK(test::own_status().events.back().reason.starts_with("9x"));
}

TEST_CASE("a status file of another version, or too large a one, is named and hides no other") {
  const forged_status sound;
  sound.put(1, channel_record("sound"));
  {
    const forged_status later("2\n");
    CHECK(test::own_status().problem.find("version 2") != std::string::npos);
    CHECK(test::own_status().channels.size() == 1);
  }
  const forged_status huge;
  huge.resize(off_t{1} << 50);
  CHECK(test::own_status().problem.find("too large") != std::string::npos);
  CHECK(test::own_status().channels.size() == 1);
}

TEST_CASE("status reads a file with two descriptors once, and only so much of one process") {
  const forged_status sound;
  sound.put(1, channel_record("sound"));
  const ur::detail::descriptor second = sound.duplicate();
  REQUIRE(second);
  CHECK(test::own_status().channels.size() == 1);

  const std::array<forged_status, 16> full{};
  for (const forged_status& each : full)
    each.resize(ur::detail::status_file::max_slots * sizeof(status_slot));
  CHECK(test::own_status().problem.find("too many channels") != std::string::npos);
}

TEST_CASE("status reads neither another user's process nor another user's file") {
  using ur::detail::process_folder;
  const forged_status file;
  const uid_t user = ::geteuid();
  CHECK(process_folder(::getpid(), user + 1).memfds("usbrdma-status:").empty());
  const process_folder own(::getpid(), user);
  const std::vector<process_folder::memfd> files = own.memfds("usbrdma-status:");
  REQUIRE(files.size() == 1);
  CHECK(own.open(files.front(), user));
  CHECK(!own.open(files.front(), user + 1));
}

TEST_CASE("a status slot that is cut short or holds anything at all costs no other slot") {
  std::mt19937_64 random(test::seed());
  const forged_status file;
  file.put(2, channel_record("sound"));
  const auto is_malformed = [] {
    const ur::process_status process = test::own_status();
    REQUIRE(!process.channels.empty());
    REQUIRE(process.channels.back().id == "sound");
    return !process.problem.empty();
  };
  for (const std::size_t index : {0, 1}) {
    const std::string whole = index == 0 ? summary_record() : channel_record("damaged");
    for (std::size_t size = 1; size < whole.size(); ++size) {
      file.put(index, whole.substr(0, size));
      REQUIRE(is_malformed());
    }
    for (int round = 0; round < 200; ++round) {
      std::string changed = whole;
      for (int count = 0; count < 4; ++count)
        changed.at(random() % changed.size()) = static_cast<char>(random());
      file.put(index, changed);
      is_malformed();
    }
    std::vector<std::uint64_t> noise(sizeof(status_slot) / 8);
    std::ranges::generate(noise, std::ref(random));
    file.put_bytes(index, noise.data());
    CHECK(is_malformed());
    file.put(index, whole + "fields of a later release");
    CHECK(!is_malformed());
  }
}
