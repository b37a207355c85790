// Joins two new tap interfaces, and delays their frames as Wi-Fi would. It stands in for netem,
// which not every kernel has. Frames keep their order, and it runs until it is killed.

#include <fcntl.h>
#include <linux/if.h>
#include <linux/if_tun.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <deque>
#include <random>
#include <string>
#include <system_error>
#include <vector>

namespace {

using steady = std::chrono::steady_clock;

struct frame {
  steady::time_point due;
  std::vector<char> bytes;
};

void require(bool succeeded, const std::string& step) {
  if (!succeeded) throw std::system_error(errno, std::system_category(), step);
}

int make_tap(const std::string& name) {
  const int tap = ::open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  require(tap >= 0, "cannot open /dev/net/tun");
  ifreq request{};
  request.ifr_flags = IFF_TAP | IFF_NO_PI;
  name.copy(request.ifr_name, IFNAMSIZ - 1);
  require(::ioctl(tap, TUNSETIFF, &request) == 0, "cannot make " + name);
  return tap;
}

[[noreturn]] void forward(std::array<pollfd, 2> taps, int least_us, int most_us) {
  std::minstd_rand random;  // Every run has the same delays.
  std::uniform_int_distribution<int> delay(least_us, most_us);
  std::array<std::deque<frame>, 2> queues;
  std::array<char, 2048> buffer{};
  for (;;) {
    const steady::time_point now = steady::now();
    std::chrono::nanoseconds wait = std::chrono::milliseconds(500);
    for (const std::size_t from : {0U, 1U}) {
      std::deque<frame>& queue = queues.at(from);
      for (ssize_t size = 0; (size = ::read(taps.at(from).fd, buffer.data(), buffer.size())) > 0;) {
        queue.push_back({now + std::chrono::microseconds(delay(random)),
                         {buffer.begin(), buffer.begin() + size}});
      }
      require(errno == EAGAIN, "cannot read a frame");
      for (; !queue.empty() && queue.front().due <= now; queue.pop_front()) {
        const std::vector<char>& bytes = queue.front().bytes;
        // An interface that is not up yet refuses frames with EIO.
        require(::write(taps.at(1 - from).fd, bytes.data(), bytes.size()) >= 0 || errno == EIO,
                "cannot write a frame");
      }
      if (!queue.empty()) wait = std::min(wait, queue.front().due - now);
    }
    const timespec timeout{0, wait.count()};
    require(::ppoll(taps.data(), taps.size(), &timeout, nullptr) >= 0, "cannot wait for frames");
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 5) {
    std::fputs("usage: delay_line TAP TAP LEAST_MICROSECONDS MOST_MICROSECONDS\n", stderr);
    return 2;
  }
  try {
    forward({{{make_tap(argv[1]), POLLIN, 0}, {make_tap(argv[2]), POLLIN, 0}}}, std::stoi(argv[3]),
            std::stoi(argv[4]));
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "delay_line: %s\n", failure.what());
    return 1;
  }
}
