verbs_tests = executable(
  'verbs',
  'model_test.cpp',
  'device_test.cpp',
  'queue_pair_test.cpp',
  'requests_test.cpp',
  'batch_test.cpp',
  'options_test.cpp',
  '../channel/allocations.cpp',
  '../lanes/verbs/transport_test.cpp',
  '../lanes/verbs/lane_test.cpp',
  '../lanes/verbs/conformance_test.cpp',
  '../lanes/verbs/channel_test.cpp',
  '../lanes/verbs/failover_test.cpp',
  '../lanes/verbs/usb4_test.cpp',
  '../lanes/verbs/card_test.cpp',
  dependencies: [test_support, verbs_model],
)
test('verbs on the model', verbs_tests, args: '--test-suite-exclude=soft-roce')
test(
  'verbs in the guest',
  rdma_guest,
  args: [files('in_guest'), verbs_tests, get_variable('rc_pingpong', [])],
  suite: 'guest',
  timeout: 60,
  is_parallel: false,
  priority: -1,
)
