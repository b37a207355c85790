channel_tests = executable(
  'channel',
  'absence_test.cpp',
  'allocations.cpp',
  'cable_test.cpp',
  'callback_test.cpp',
  'channel_test.cpp',
  'connect_test.cpp',
  'containers_test.cpp',
  'fork_test.cpp',
  'lists_test.cpp',
  'matching_test.cpp',
  'peer_test.cpp',
  'replug_test.cpp',
  'reset_test.cpp',
  'shared_test.cpp',
  'slow_resolver_test.cpp',
  '../lanes/tcp/batch_test.cpp',
  '../lanes/tcp/conformance_test.cpp',
  dependencies: [test_support, dependency('dl')],
)
test('channel', channel_tests, suite: 'threads')
test('channel on epoll', channel_tests, env: {'USBRDMA_BACKEND': 'epoll'})
