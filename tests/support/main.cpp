#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

namespace test {

int assertion_count() {
  const doctest::detail::ContextState& state = *doctest::detail::g_cs;
  return state.numAsserts + state.numAssertsCurrentTest_atomic;
}

}  // namespace test
