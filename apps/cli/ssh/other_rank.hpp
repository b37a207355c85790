// The far side of `--to`: a rank that ssh has started.
#pragma once

#include <csignal>
#include <cstdlib>
#include <string>

#include <usbrdma/auth/memory_key.hpp>

#include "protocol.hpp"
#include "ranks.hpp"

namespace cli::ssh {

class started_rank {
 public:
  /// Takes standard input and output for the messages of rank 0.
  started_rank() : input_(ctx_, duplicate(STDIN_FILENO)), output_(ctx_, duplicate(STDOUT_FILENO)) {
    std::signal(SIGPIPE, SIG_IGN);  // The work goes on if only ssh is lost.
  }

  void run(const other_rank& work) {
    ctx_.run(output_.write(std::string(greeting_start) + std::string(own_version) + '\n'));
    const start_request request = start_request::decode(ctx_.run(receive()));
    message arguments = ctx_.run(receive());
    for (std::size_t i = 0; i < inherited_variables.size(); ++i) {
      if (request.variables[i].empty()) continue;
      checked(::setenv(inherited_variables.at(i), request.variables[i].c_str(), 0), "setenv");
    }
    usbrdma::join_options joining;
    joining.rank = static_cast<int>(request.rank);
    joining.size = static_cast<int>(request.size);
    joining.coordinator = address_of_first_rank(request);
    joining.channel.authenticator = usbrdma::auth::key_from_text(request.key);
    joining.exchange = [this](std::string own) { return all_gather(std::move(own)); };
    ctx_.run(work(ctx_, joining, std::move(arguments)));
  }

 private:
  static owned_descriptor duplicate(int descriptor) {
    return owned_descriptor(checked(::fcntl(descriptor, F_DUPFD_CLOEXEC, 0), "fcntl"));
  }

  /// Where ssh came from, unless that is a jump host. Ranks that share no subnet need it.
  static std::string address_of_first_rank(const start_request& request) {
    const char* variable = std::getenv("SSH_CONNECTION");
    const std::string connection = variable == nullptr ? "" : variable;
    const std::string client = connection.substr(0, connection.find(' '));
    if (client.empty() || request.addresses.find(' ' + client + ' ') == std::string::npos)
      return {};
    // Only the host counts, but an address has a port.
    return (client.find(':') == std::string::npos ? client : '[' + client + ']') + ":1";
  }

  usbrdma::task<message> receive() {
    std::optional<message> fields = co_await input_.receive();
    if (!fields) throw CLI::RuntimeError(1);  // Rank 0 has given up, and says why itself.
    co_return std::move(*fields);
  }

  usbrdma::task<message> all_gather(std::string own) {
    message fields;
    fields.push_back(std::move(own));
    co_await output_.send(fields);
    co_return co_await receive();
  }

  usbrdma::context ctx_;
  pipe_reader input_;
  pipe_writer output_;
};

}  // namespace cli::ssh
