plugin_tests = executable(
  'plugin',
  'failure_test.cpp',
  'link_speeds_test.cpp',
  'loading_test.cpp',
  'settings_test.cpp',
  'traffic_test.cpp',
  cpp_args: [
    '-DPLUGIN="@0@"'.format(nccl_plugin.full_path()),
    '-DRCCL_PLUGIN="@0@"'.format(rccl_plugin.full_path()),
  ],
  include_directories: '../../apps/nccl_plugin',
  dependencies: [test_support, dependency('dl')],
)
test(
  'nccl plugin',
  plugin_tests,
  args: '--test-suite-exclude=soft-roce',
  depends: [nccl_plugin, rccl_plugin],
  suite: 'threads',
)
test(
  'nccl plugin in the guest',
  rdma_guest,
  args: [plugin_tests, '--test-suite=soft-roce', '--no-colors'],
  depends: nccl_plugin,
  suite: 'guest',
  timeout: 60,
  is_parallel: false,
  priority: -1,
)
