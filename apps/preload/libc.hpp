// Defines functions in place of the C library's, and reaches the originals.
#pragma once

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <string_view>
#include <type_traits>

/// Starts the definition of the exported function `name`. In C++ it has another name, so that it
/// need not agree with the attributes and redirections in the C library's headers.
#define INTERPOSE(result, name, ...)                                                          \
  extern "C" [[gnu::visibility("default")]] result interposed_##name(__VA_ARGS__) asm(#name); \
  result interposed_##name(__VA_ARGS__)

/// The function that the program would have called as `name`.
#define ORIGINAL(name) ::preload::original<#name, decltype(::preload::type_of(&::name))>::get()

namespace preload {

template <std::size_t Size>
struct symbol_name {
  constexpr symbol_name(const char (&name)[Size]) { std::copy_n(name, Size, text); }

  char text[Size]{};
};

// A function's type without its attributes.
template <class Result, class... Arguments>
auto type_of(Result (*)(Arguments...)) -> Result (*)(Arguments...);
template <class Result, class... Arguments>
auto type_of(Result (*)(Arguments..., ...)) -> Result (*)(Arguments..., ...);

template <symbol_name Name, class Pointer>
class original {
 public:
  static Pointer get() noexcept {
    static_cast<void>(found_at_load_);
    const Pointer known = address_.load(std::memory_order_relaxed);
    return known != nullptr ? known : find();
  }

 private:
  static Pointer find() noexcept {
    address_.store(reinterpret_cast<Pointer>(::dlsym(RTLD_NEXT, Name.text)),
                   std::memory_order_relaxed);
    return address_.load(std::memory_order_relaxed);
  }

  // A signal handler may not use `dlsym`, so it is called at load. Another library's constructor
  // can need the function before that.
  static constinit inline std::atomic<Pointer> address_ = nullptr;
  static inline const bool found_at_load_ = find() != nullptr;
};

/// Whether `code`, such as a return address, lies in this library.
inline bool is_own_code(const void* code) noexcept {
  Dl_info theirs{};
  Dl_info ours{};
  return ::dladdr(code, &theirs) != 0 &&
         ::dladdr(reinterpret_cast<const void*>(&is_own_code), &ours) != 0 &&
         theirs.dli_fbase == ours.dli_fbase;
}

/// For a function that fails as a system call does.
inline int fail(int error) noexcept {
  errno = error;
  return -1;
}

/// Tells the user, in one line on standard error. It takes no lock and allocates nothing.
inline void remark(std::string_view text) noexcept {
  constexpr std::string_view prefix = "usbrdma exec: ";
  std::array<char, 1024> line{};
  text = text.substr(0, line.size() - prefix.size() - 1);
  char* end = std::ranges::copy(prefix, line.data()).out;
  end = std::ranges::replace_copy_if(text, end, [](unsigned char c) { return c < ' '; }, '?').out;
  *end++ = '\n';
  const auto size = static_cast<std::size_t>(end - line.data());
  ORIGINAL(write)(STDERR_FILENO, line.data(), size);  // A failure has nowhere to be told.
}

/// The same, the first time that this place in the code is reached.
template <auto Place = [] {}>
void remark_once(std::string_view text) noexcept {
  static constinit std::atomic_flag said;
  if (!said.test_and_set()) remark(text);
}

}  // namespace preload
