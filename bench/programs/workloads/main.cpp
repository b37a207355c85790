// The traffic for those rows of the benchmark that `usbrdma bench` cannot make.

#include <cstdio>
#include <exception>
#include <map>
#include <string>
#include <vector>

#include "side.hpp"

int main(int argc, char** argv) {
  using namespace workloads;
  const std::map<std::string, ur::task<> (*)(side&)> known{{"stream", stream},
                                                           {"urgent", urgent},
                                                           {"memory", memory},
                                                           {"idle", idle},
                                                           {"crowd", crowd},
                                                           {"soak", soak},
                                                           {"answers", answers},
                                                           {"one-buffer", one_buffer},
                                                           {"absent-channel", absent_channel},
                                                           {"absent-socket", absent_socket},
                                                           {"ping-pong", ping_pong},
                                                           {"token-channel", token_on_channel},
                                                           {"token-socket", token_on_socket},
                                                           {"token-mptcp", token_on_mptcp}};
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() < 4 || !known.contains(words[0])) {
    std::fputs("usage: workloads NAME call|listen ADDRESS SECONDS [NUMBER...]\n", stderr);
    return 2;
  }
  try {
    side self;
    self.calling = words[1] == "call";
    self.address = words[2];
    self.length = seconds(std::stod(words[3]));
    for (std::size_t i = 4; i < words.size(); ++i) self.numbers.push_back(std::stoull(words[i]));
    self.ctx.run(known.at(words[0])(self));
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "%s: %s\n", words[0].c_str(), failure.what());
    return 1;
  }
}
