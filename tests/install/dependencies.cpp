// Needs all that a header-only way in gives: the headers, C++20 and both libraries. It leaves out
// the channel, which the plain #include compiles, and so takes a second.

#include <infiniband/verbs.h>
#include <liburing.h>

#include <usbrdma/core/error.hpp>
#include <usbrdma/version.hpp>

#ifdef USBRDMA_SEPARATE_COMPILATION
#error "header-only is the default"
#endif

static_assert(USBRDMA_VERSION_MAJOR > 0 || USBRDMA_VERSION_MINOR > 0);

int main() {
  ::io_uring_free_probe(::io_uring_get_probe());
  const usbrdma::error failure(usbrdma::errc::closed, ::ibv_wc_status_str(IBV_WC_SUCCESS));
  return failure.code() == usbrdma::errc::closed ? 0 : 1;
}
