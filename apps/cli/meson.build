tool_sources = files(
  'main.cpp',
  'help.cpp',
  'completion.cpp',
  'bench.cpp',
  'keygen.cpp',
  'exec.cpp',
  'tunnel.cpp',
  'run.cpp',
  'sync.cpp',
  'serve.cpp',
  'pull.cpp',
  'list.cpp',
  'ssh/first_rank.cpp',
  'ssh/options.cpp',
  'status.cpp',
  'status/json.cpp',
  'status/prometheus.cpp',
  'status/text.cpp',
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

# So that `exec` finds its library in a tree that has been moved.
preload_from_bindir = run_command(
  ['realpath', '--no-symlinks', '--canonicalize-missing'],
  ['--relative-to', get_option('prefix') / get_option('bindir')],
  get_option('prefix') / preload_dir,
  check: true,
).stdout().strip()

usbrdma_tool = executable(
  'usbrdma',
  tool_sources,
  cpp_args: [
    '-DUSBRDMA_TOOL_VERSION="@0@"'.format(meson.project_version()),
    '-DUSBRDMA_PRELOAD_FROM_BINDIR="@0@"'.format(preload_from_bindir),
  ],
  dependencies: tool_deps,
  install: true,
)
