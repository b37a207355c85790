// The one translation unit of the compiled library.

#include <usbrdma/src.hpp>
