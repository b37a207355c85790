#pragma once

#include <cstdint>

namespace usbrdma {

/// Which work goes first when there is more than can go at once.
enum class priority : std::uint8_t { urgent, normal, bulk };

}  // namespace usbrdma
