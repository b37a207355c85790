// Copies standard input to a connection, or a connection to standard output, with blocking calls.
//
// usage: blocking_copy send ADDRESS PORT | receive ADDRESS PORT

#include <arpa/inet.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int checked(ssize_t result, const char* step) {
  if (result < 0) err(1, "%s", step);
  return (int)result;
}

// With a size that the compiler cannot know, _FORTIFY_SOURCE calls __read_chk.
static void copy(int from, int to, size_t size) {
  static char buffer[100000];
  for (int count; (count = checked(read(from, buffer, size), "read")) > 0;) {
    if (checked(write(to, buffer, (size_t)count), "write") != count) errx(1, "a short write");
  }
}

int main(int argc, char** argv) {
  if (argc != 4) errx(2, "wrong arguments");
  struct sockaddr_in address = {AF_INET, htons((uint16_t)atoi(argv[3])), {inet_addr(argv[2])}, {0}};
  const int end = checked(socket(AF_INET, SOCK_STREAM, 0), "socket");
  const size_t size = 99999 - strlen(argv[1]);
  if (strcmp(argv[1], "send") == 0) {
    checked(connect(end, (struct sockaddr*)&address, sizeof address), "connect");
    copy(STDIN_FILENO, end, size);
    return 0;  // Without closing.
  }
  checked(bind(end, (struct sockaddr*)&address, sizeof address), "bind");
  checked(listen(end, 1), "listen");
  copy(checked(accept(end, NULL, NULL), "accept"), STDOUT_FILENO, size);
  return 0;
}
