cluster_tests = executable(
  'cluster',
  'launch_test.cpp',
  'reduce_test.cpp',
  dependencies: test_support,
)
test('cluster', cluster_tests)
