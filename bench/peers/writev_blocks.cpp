// Moves shuffled blocks to shuffled blocks over one plain socket, with writev and readv. Both sides
// know the order, so no addresses travel. The memory is on huge pages, as our regions are.

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <span>
#include <string>
#include <vector>

namespace {

using steady = std::chrono::steady_clock;

void require(bool holds, const char* step) {
  if (holds) return;
  std::perror(step);
  std::exit(1);
}

int open_socket(bool calling, const std::string& host, int port) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(static_cast<std::uint16_t>(port));
  require(::inet_pton(AF_INET, host.c_str(), &address.sin_addr) == 1, "inet_pton");
  const auto* name = reinterpret_cast<const sockaddr*>(&address);
  int link = ::socket(AF_INET, SOCK_STREAM, 0);
  require(link >= 0, "socket");
  if (calling) {
    require(::connect(link, name, sizeof address) == 0, "connect");
  } else {
    require(::bind(link, name, sizeof address) == 0 && ::listen(link, 1) == 0, "listen");
    link = ::accept(link, nullptr, nullptr);
    require(link >= 0, "accept");
  }
  const int on = 1;
  require(::setsockopt(link, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "setsockopt");
  return link;
}

std::vector<iovec> shuffled_blocks(std::size_t bytes, std::size_t block, unsigned seed) {
  auto* memory = static_cast<char*>(std::aligned_alloc(std::size_t{2} << 20, bytes));
  require(memory != nullptr, "aligned_alloc");
  if (::madvise(memory, bytes, MADV_HUGEPAGE) != 0) std::perror("madvise");
  std::memset(memory, 1, bytes);
  std::vector<iovec> blocks;
  for (std::size_t at = 0; at < bytes; at += block) blocks.push_back({memory + at, block});
  std::shuffle(blocks.begin(), blocks.end(), std::mt19937_64(seed));
  return blocks;
}

/// False at the end of the stream.
bool move_all(bool sending, int link, std::vector<iovec> blocks) {
  for (std::span<iovec> rest = blocks; !rest.empty();) {
    const int count = static_cast<int>(std::min<std::size_t>(rest.size(), IOV_MAX));
    const ssize_t result = (sending ? ::writev : ::readv)(link, rest.data(), count);
    require(result >= 0, sending ? "writev" : "readv");
    if (result == 0) return false;
    auto moved = static_cast<std::size_t>(result);
    for (; !rest.empty() && moved >= rest[0].iov_len; rest = rest.subspan(1))
      moved -= rest[0].iov_len;
    if (moved > 0)
      rest[0] = {static_cast<char*>(rest[0].iov_base) + moved, rest[0].iov_len - moved};
  }
  return true;
}

}  // namespace

int main(int argc, char** argv) {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() != 6) {
    std::fputs("usage: writev_blocks call|listen HOST PORT BYTES BLOCK_BYTES SECONDS\n", stderr);
    return 2;
  }
  const bool calling = words[0] == "call";
  const std::size_t bytes = std::stoull(words[3]);
  const std::vector<iovec> blocks = shuffled_blocks(bytes, std::stoull(words[4]), calling ? 1 : 2);
  const int link = open_socket(calling, words[1], std::stoi(words[2]));
  char answer = 0;
  if (!calling) {
    while (move_all(false, link, blocks)) require(::write(link, &answer, 1) == 1, "write");
    return 0;
  }
  const auto round = [&] {
    require(move_all(true, link, blocks) && ::read(link, &answer, 1) == 1, "read");
  };
  round();
  const steady::time_point start = steady::now();
  std::chrono::duration<double> elapsed{};
  std::size_t sent = 0;
  for (const double length = std::stod(words[5]); elapsed.count() < length; sent += bytes) {
    round();
    elapsed = steady::now() - start;
  }
  std::printf("{\"bytes\": %zu, \"seconds\": %g}\n", sent, elapsed.count());
}
