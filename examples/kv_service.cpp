// A prefill service, and decoders that keep what it computes in paged KV caches.
//
// The service computes on its main thread, while its shared context takes requests and writes
// finished ones straight into the decoders' pages. The decoders are plain functions with no
// coroutine, and cancel some requests. All run in this one process, over loopback.

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <future>
#include <map>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include <usbrdma/usbrdma.hpp>

namespace ur = usbrdma;

// The protocol. A decoder first sends its cache's `remote`. A request is the prompt's tokens and
// then the pages to fill, under a tag of its own, and an empty message with that tag cancels it.
// Either way it gets one answer, after which the service no longer touches those pages.
enum class answer : std::uint8_t { filled, cancelled };

constexpr std::size_t page_tokens = 16;
constexpr std::size_t page_size = 1024;  // In floats.
constexpr std::size_t most_pages = 256;  // Of one prompt.
constexpr std::size_t slot_size = most_pages * page_size;
constexpr std::size_t slots = 4;
constexpr int decoders = 3;

/// Stands in for the model.
void compute_page(std::span<const std::uint32_t> tokens, std::span<float> page) {
  for (std::size_t i = 0; i < page.size(); ++i)
    page[i] = static_cast<float>((tokens[i % page_tokens] * (i + 1)) % 65521);
}

ur::context_options shared() {
  ur::context_options options;
  options.shared = true;
  return options;
}

struct job {
  std::span<const std::uint32_t> tokens;
  std::span<float> output;
  std::stop_token stop;
  ur::oneshot<>::setter done;
};

class prefill_service {
 public:
  prefill_service() {
    for (std::size_t slot = 0; slot < slots; ++slot) free_slots_.blocking_push(slot);
  }

  std::string address() const { return listener_.addresses().front(); }

  /// Returns when every decoder has come and gone.
  void run() {
    ur::task_handle<> network = ctx_.start(accept_decoders());
    network.on_done([this] { jobs_.close(); });
    while (const std::optional<job> next = jobs_.blocking_pop()) {
      for (std::size_t page = 0; page < next->output.size() / page_size; ++page) {
        if (next->stop.stop_requested()) break;
        compute_page(next->tokens.subspan(page * page_tokens, page_tokens),
                     next->output.subspan(page * page_size, page_size));
      }
      next->done.set_value();
    }
    network.get();
  }

 private:
  struct decoder {
    ur::channel peer;
    ur::remote<float> cache;
    std::map<std::uint64_t, std::stop_source> requests;
  };

  ur::task<> accept_decoders() {
    auto accept = [this](ur::scope& served) -> ur::task<> {
      for (int count = 0; count < decoders; ++count) {
        ur::channel peer = co_await listener_.accept();
        served.spawn(serve(std::move(peer)));
      }
    };
    co_await ur::with_scope(accept);
  }

  /// A decoder that fails takes only its own requests with it.
  ur::task<> serve(ur::channel peer) {
    decoder client{std::move(peer), {}, {}};
    auto take_requests = [&](ur::scope& running) -> ur::task<> {
      client.cache = co_await client.peer.recv_value<ur::remote<float>>();
      for (std::vector<std::uint32_t> words(most_pages * (page_tokens + 1));;) {
        const ur::message_info got = co_await client.peer.recv(words, ur::any_tag);
        const std::span request = std::span(words).first(got.size);
        const auto known = client.requests.find(got.label.value);
        if (!request.empty()) {
          running.spawn(answer_request(client, got.label, {request.begin(), request.end()}));
        } else if (known != client.requests.end()) {
          known->second.request_stop();
        }
      }
    };
    const ur::result<> end = co_await ur::attempt(ur::with_scope(take_requests));
    if (end.code() != ur::errc::closed) std::fprintf(stderr, "%s\n", end.error().what());
  }

  ur::task<> answer_request(decoder& client, ur::tag id, std::vector<std::uint32_t> words) {
    const std::stop_token stop = client.requests[id.value].get_token();
    const ur::result<> outcome =
        co_await ur::attempt(ur::with_stop_token(fill_pages(client, id, words, stop), stop));
    client.requests.erase(id.value);
    if (outcome.code() == ur::errc::cancelled) {
      co_await client.peer.send_value(answer::cancelled, id);
    } else {
      outcome.value();
    }
  }

  ur::task<> fill_pages(decoder& client, ur::tag id, std::span<const std::uint32_t> words,
                        std::stop_token stop) {
    const std::size_t count = words.size() / (page_tokens + 1);
    std::vector<ur::extent> pages;
    for (const std::size_t page : words.last(count))
      pages.push_back({pages.size() * page_size, page * page_size, page_size});

    const std::optional<std::size_t> slot = co_await free_slots_.pop();
    const slot_lease lease{free_slots_, slot.value()};
    const std::span<float> output = memory_.slice(*slot * slot_size, count * page_size);
    ur::oneshot<> computed;
    job work{words, output, std::move(stop), computed.make_setter()};
    co_await jobs_.push_from(work);
    // The main thread now uses `words` and the slot, so even a cancelled request waits for it.
    co_await ur::shield(computed.wait());
    const ur::notice done{id, answer::filled};
    co_await client.peer.write(output, client.cache, pages, done);
  }

  struct slot_lease {
    ~slot_lease() { static_cast<void>(free.try_push(slot)); }  // There is room for every slot.

    ur::task_queue<std::size_t>& free;
    std::size_t slot;
  };

  ur::context ctx_{shared()};
  ur::listener listener_ = ur::listen(ctx_, "127.0.0.1:0");
  ur::region<float> memory_ = ctx_.allocate<float>(slots * slot_size);
  ur::task_queue<std::size_t> free_slots_{slots};
  ur::task_queue<job> jobs_{slots};
};

struct prompt {
  std::vector<std::uint32_t> tokens;
  std::vector<std::uint32_t> pages;
  ur::task_handle<answer> outcome;
};

/// Stands in for decoding, which reads every page of the prompt.
void decode(const prompt& filled, const ur::region<float>& cache) {
  std::vector<float> expected(page_size);
  for (std::size_t i = 0; i < filled.pages.size(); ++i) {
    compute_page(std::span(filled.tokens).subspan(i * page_tokens, page_tokens), expected);
    if (!std::ranges::equal(expected, cache.slice(filled.pages[i] * page_size, page_size)))
      throw std::runtime_error("a page is wrong");
  }
}

/// Asks for several prompts at once, and decodes each while the next ones arrive.
void run_decoder(const std::string& address, unsigned number) {
  constexpr std::size_t prompts = 6;
  ur::context ctx(shared());
  ur::channel service = ctx.run(ur::connect(ctx, address));
  ur::region<float> cache = ctx.allocate<float>(prompts * slot_size);
  const ur::grant<float> access = service.expose(cache, ur::access::write);
  ctx.run(service.send_value(access.remote()));

  std::mt19937 random(number);
  std::vector<std::uint32_t> free_pages(prompts * most_pages);
  std::iota(free_pages.begin(), free_pages.end(), 0);
  std::ranges::shuffle(free_pages, random);

  std::vector<prompt> batch(prompts);
  for (std::size_t id = 1; prompt & next : batch) {
    const std::size_t count = 1 + (random() % most_pages);
    next.tokens.resize(count * page_tokens);
    std::ranges::generate(next.tokens, [&] { return random() % 32000; });
    std::ranges::copy(std::span(free_pages).last(count), std::back_inserter(next.pages));
    free_pages.resize(free_pages.size() - count);

    const std::array request{std::span(next.tokens), std::span(next.pages)};
    ctx.run(service.send(request, ur::tag{id}));
    next.outcome = ctx.start(service.recv_value<answer>(ur::tag{id}));
    if (id % 3 == 0) ctx.run(service.send(std::span<std::uint32_t>(), ur::tag{id}));
    ++id;
  }

  std::size_t decoded = 0;
  for (prompt& next : batch) {
    if (next.outcome.get() == answer::cancelled) continue;
    decode(next, cache);
    ++decoded;
  }
  ctx.run(service.close());
  std::printf("decoder %u: %zu prompts decoded, %zu cancelled\n", number, decoded,
              prompts - decoded);
}

int main() {
  try {
    prefill_service service;
    std::vector<std::future<void>> clients;
    for (unsigned number = 0; number < decoders; ++number)
      clients.push_back(std::async(std::launch::async, run_decoder, service.address(), number));
    service.run();
    for (std::future<void>& client : clients) client.get();
  } catch (const std::exception& failure) {
    std::fprintf(stderr, "%s\n", failure.what());
    return 1;
  }
}
