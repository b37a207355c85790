tool_sources = files(
  'main.cpp',
  'bench.cpp',
  'keygen.cpp',
  'tunnel.cpp',
  'run.cpp',
  'sync.cpp',
  'serve.cpp',
  'pull.cpp',
  'status.cpp',
  'status/json.cpp',
  'status/prometheus.cpp',
  'status/text.cpp',
  'doctor.cpp',
  'doctor/rdma.cpp',
  'doctor/subnets.cpp',
  'doctor/system.cpp',
  'doctor/thunderbolt.cpp',
  'topo.cpp',
  'topo/plan.cpp',
  'topo/survey.cpp',
)

tool_deps = [
  own_dep,
  dependency('CLI11', include_type: 'system'),
  dependency('nlohmann_json', include_type: 'system'),
  dependency('libsodium'),
  dependency('libxxhash'),
]

usbrdma_tool = executable(
  'usbrdma',
  tool_sources,
  cpp_args: '-DUSBRDMA_TOOL_VERSION="@0@"'.format(meson.project_version()),
  dependencies: tool_deps,
  install: true,
)
