#pragma once

// Chooses between header-only use and USBRDMA_SEPARATE_COMPILATION.
//
// A function that is declared with USBRDMA_DECL has its body in an `impl/*.ipp` file. By default
// the header includes that file. In separate compilation only src.hpp does. No type may differ
// between the two modes.

#include <usbrdma/version.hpp>

#ifdef USBRDMA_SEPARATE_COMPILATION
#define USBRDMA_DECL
#else
#define USBRDMA_DECL inline
#endif

namespace usbrdma::inline USBRDMA_ABI::detail {

// A linker refuses a symbol that is thread-local in only some objects, and its error shows this
// name. The symbol is hidden, so each shared library chooses its own mode.
#ifdef USBRDMA_SEPARATE_COMPILATION
[[gnu::used,
  gnu::visibility(
      "hidden")]] inline thread_local char define_USBRDMA_SEPARATE_COMPILATION_in_all_files_or_none;
#else
[[gnu::used,
  gnu::visibility("hidden")]] inline char define_USBRDMA_SEPARATE_COMPILATION_in_all_files_or_none;
#endif

}  // namespace usbrdma::inline USBRDMA_ABI::detail
