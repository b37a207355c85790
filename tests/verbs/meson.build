# The linker sends these calls to the model: see model/wrap.cpp.
modelled_calls = [
  '_ibv_query_gid_table',
  'ibv_ack_cq_events',
  'ibv_alloc_pd',
  'ibv_close_device',
  'ibv_create_comp_channel',
  'ibv_create_cq',
  'ibv_create_qp',
  'ibv_dealloc_pd',
  'ibv_dereg_mr',
  'ibv_destroy_comp_channel',
  'ibv_destroy_cq',
  'ibv_destroy_qp',
  'ibv_free_device_list',
  'ibv_get_cq_event',
  'ibv_get_device_list',
  'ibv_modify_qp',
  'ibv_open_device',
  'ibv_query_device',
  'ibv_query_port',
  'ibv_reg_dmabuf_mr',
  'ibv_reg_mr_iova2',
]
wrap_flags = []
foreach call : modelled_calls
  wrap_flags += '-Wl,--wrap=' + call
endforeach

verbs_model = declare_dependency(
  link_whole: static_library(
    'verbs_model',
    'model/data_path.cpp',
    'model/devices.cpp',
    'model/fabric.cpp',
    'model/queues.cpp',
    'model/wire.cpp',
    'model/wrap.cpp',
    dependencies: [usbrdma_dep, doctest_dep],
  ),
  link_args: wrap_flags,
)

verbs_tests = executable(
  'verbs',
  'model_test.cpp',
  'device_test.cpp',
  'queue_pair_test.cpp',
  'transport_test.cpp',
  'lane_test.cpp',
  'conformance_test.cpp',
  'budget_test.cpp',
  dependencies: [test_support, precompiled, verbs_model],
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
