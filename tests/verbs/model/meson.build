# The linker sends these calls to the model: see wrap.cpp.
modelled_calls = [
  '_ibv_query_gid_table',
  'getrlimit64',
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
  'ibv_query_qp',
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
    'data_path.cpp',
    'devices.cpp',
    'fabric.cpp',
    'queues.cpp',
    'sysfs.cpp',
    'wire.cpp',
    'wrap.cpp',
    dependencies: own_dep,
  ),
  include_directories: '../..',
  link_args: wrap_flags,
)
