channel_tests = executable('channel', 'tcp_conformance_test.cpp', dependencies: test_support)
test('channel', channel_tests)
test('channel on epoll', channel_tests, env: {'USBRDMA_BACKEND': 'epoll'})
