// 64-byte messages from a ZeroMQ PUSH socket to a PULL socket, which prints how many it got.
//
// usage: zeromq_rate pull ENDPOINT | push ENDPOINT SECONDS

#include <zmq.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace {

using steady = std::chrono::steady_clock;
using seconds = std::chrono::duration<double>;

int check(int result) {
  if (result >= 0) return result;
  std::fprintf(stderr, "zeromq_rate: %s\n", zmq_strerror(zmq_errno()));
  std::exit(1);
}

void push(void* socket, const char* endpoint, seconds length) {
  const std::array<char, 64> message{};
  check(zmq_connect(socket, endpoint));
  for (const auto end = steady::now() + length; steady::now() < end;) {
    for (int i = 0; i < 1024; ++i) check(zmq_send(socket, message.data(), message.size(), 0));
  }
  check(zmq_send(socket, message.data(), 0, 0));
}

void pull(void* socket, const char* endpoint) {
  std::array<char, 64> message{};
  check(zmq_bind(socket, endpoint));
  check(zmq_recv(socket, message.data(), message.size(), 0));
  const auto start = steady::now();
  long messages = 0;
  while (check(zmq_recv(socket, message.data(), message.size(), 0)) > 0) ++messages;
  std::printf("{\"messages\": %ld, \"seconds\": %f}\n", messages,
              seconds(steady::now() - start).count());
}

}  // namespace

int main(int argc, char** argv) {
  const bool pushing = argc == 4 && std::string_view(argv[1]) == "push";
  if (!pushing && (argc != 3 || std::string_view(argv[1]) != "pull")) {
    std::fputs("usage: zeromq_rate pull ENDPOINT | push ENDPOINT SECONDS\n", stderr);
    return 2;
  }
  void* context = zmq_ctx_new();
  void* socket = zmq_socket(context, pushing ? ZMQ_PUSH : ZMQ_PULL);
  // The default of 1,000 queued messages makes the threads wait for each other.
  const int queue_length = 100'000;
  check(zmq_setsockopt(socket, pushing ? ZMQ_SNDHWM : ZMQ_RCVHWM, &queue_length, sizeof(int)));
  if (pushing) {
    push(socket, argv[2], seconds(std::atof(argv[3])));
  } else {
    pull(socket, argv[2]);
  }
  check(zmq_close(socket));
  check(zmq_ctx_term(context));
}
