#include <usbrdma/usbrdma.hpp>
