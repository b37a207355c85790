tool_sources = files(
  'main.cpp',
  'help.cpp',
  'completion.cpp',
  'bench.cpp',
  'keygen.cpp',
  'tunnel.cpp',
  'run.cpp',
  'sync.cpp',
  'serve.cpp',
  'pull.cpp',
  'doctor.cpp',
  'doctor/idle_states.cpp',
  'doctor/ports.cpp',
  'doctor/rdma.cpp',
  'doctor/settings.cpp',
  'doctor/subnets.cpp',
  'doctor/system.cpp',
  'doctor/thunderbolt.cpp',
  'topo.cpp',
  'topo/check_plan.cpp',
  'topo/check_ports.cpp',
  'topo/measure.cpp',
  'topo/plan.cpp',
  'topo/report.cpp',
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
