tool_helpers = executable(
  'helpers',
  'helpers_test.cpp',
  include_directories: '../../apps/cli',
  dependencies: test_support,
)
test('tool helpers', tool_helpers)

foreach name : [
  'test_main',
  'test_completion',
  'test_units',
  'test_bench',
  'test_keygen',
  'test_status',
  'test_tunnel',
  'test_run',
  'test_doctor',
  'test_sync',
  'test_sync_layouts',
  'test_ssh',
  'test_store',
  'test_topo',
]
  test(
    'tool ' + name.replace('test_', ''),
    python,
    args: ['-B', '-m', 'unittest', name],
    env: {'USBRDMA_TOOL': usbrdma_tool.full_path()},
    workdir: meson.current_source_dir(),
    depends: [usbrdma_tool, preload_library],
    timeout: 60,
  )
endforeach

if get_option('examples')
  test(
    'example load_shard',
    python,
    args: ['-B', '-m', 'unittest', 'test_load_shard'],
    env: {'USBRDMA_TOOL': usbrdma_tool.full_path(), 'USBRDMA_LOAD_SHARD': load_shard.full_path()},
    workdir: meson.current_source_dir(),
    depends: [usbrdma_tool, load_shard],
  )
  test(
    'cluster examples',
    python,
    args: ['-B', '-m', 'unittest', 'test_cluster_examples'],
    env: {
      'USBRDMA_TOOL': usbrdma_tool.full_path(),
      'USBRDMA_EXAMPLES': meson.project_build_root() / 'examples',
    },
    workdir: meson.current_source_dir(),
    depends: [usbrdma_tool, tensor_parallel, agent_router, symmetric_heap],
  )
endif

test(
  'tool in the guest',
  rdma_guest,
  args: ['python3', '-B', '-m', 'unittest', 'test_cluster_in_guest'],
  env: {'USBRDMA_TOOL': usbrdma_tool.full_path()},
  workdir: meson.current_source_dir(),
  depends: usbrdma_tool,
  suite: 'guest',
  timeout: 60,
  is_parallel: false,
  priority: -1,
)
