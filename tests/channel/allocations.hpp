#pragma once

#include <cstddef>

namespace test {

/// Counts of calls to the global `operator new`, which allocations.cpp replaces.
std::ptrdiff_t total_allocations();
std::ptrdiff_t live_allocations();

}  // namespace test
