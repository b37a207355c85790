one_host = executable(
  'one_host',
  'channel_test.cpp',
  '../../memory/dma_buf_test.cpp',
  'handshake_test.cpp',
  'lane_test.cpp',
  '../../memory/numa_test.cpp',
  link_args: '-Wl,--wrap=ioctl',
  dependencies: test_support,
)
test('one host', one_host, args: '--test-suite-exclude=guest', suite: 'threads')
test(
  'one host on epoll',
  one_host,
  args: '--test-suite-exclude=guest',
  env: {'USBRDMA_BACKEND': 'epoll'},
)
test(
  'NUMA and dma-buf in the guest',
  rdma_guest,
  args: ['--numa', one_host, '--test-suite=guest'],
  suite: 'guest',
  timeout: 60,
  is_parallel: false,
  priority: -1,
)
