test_support = declare_dependency(
  include_directories: '.',
  link_with: static_library('test_support', 'support/main.cpp'),
  dependencies: usbrdma_dep,
)

runtime = executable(
  'runtime',
  'core/task_test.cpp',
  'io/context_test.cpp',
  'io/socket_test.cpp',
  'memory/region_test.cpp',
  dependencies: test_support,
)
test('runtime', runtime)
test('runtime on epoll', runtime, env: {'USBRDMA_BACKEND': 'epoll'})
