# The folders mirror include/ and apps/. Each executable is one translation unit, so tests of several
# folders share one where they need the same headers.

cables = find_program('../scripts/cables')
rdma_guest = find_program('../scripts/rdma-guest')
python = find_program('python3')

# Hides the default key of whoever runs the tests.
no_default_key = {'XDG_CONFIG_HOME': '/dev/null'}

# By default every test has a network of its own, with only a loopback in it.
add_test_setup(
  'sandbox',
  exe_wrapper: [cables, '--sandbox'],
  env: no_default_key,
  timeout_multiplier: 10,
  is_default: true,
)
add_test_setup('plain', env: no_default_key, timeout_multiplier: 10)

# Debian's doctest has no pkg-config file, so `dependency` would find it only where CMake is.
if meson.get_compiler('cpp').has_header('doctest/doctest.h')
  doctest_dep = declare_dependency()
else
  doctest_dep = dependency('doctest', include_type: 'system')
endif
test_support = declare_dependency(
  include_directories: '.',
  compile_args: '-DSOURCE_ROOT="@0@"'.format(meson.project_source_root()),
  link_with: static_library('test_support', 'support/main.cpp', dependencies: doctest_dep),
  dependencies: [own_dep, doctest_dep],
)

hidden_library = shared_library(
  'hidden',
  'core/shared_library.cpp',
  gnu_symbol_visibility: 'inlineshidden',
  include_directories: '../include',
)
isolated_library = shared_library(
  'isolated',
  objects: hidden_library.extract_all_objects(recursive: false),
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'core/shared_library.map',
  link_depends: 'core/shared_library.map',
)

runtime = executable(
  'runtime',
  'core/log_test.cpp',
  'core/shared_library_test.cpp',
  'core/task_test.cpp',
  'core/version_test.cpp',
  'core/when_test.cpp',
  'io/context_test.cpp',
  'io/fork_test.cpp',
  'io/race_test.cpp',
  'io/socket_batch_test.cpp',
  'io/socket_test.cpp',
  'io/spin_policy_test.cpp',
  'memory/region_test.cpp',
  cpp_args: [
    '-DISOLATED_LIBRARY="@0@"'.format(isolated_library.full_path()),
    '-DPROJECT_VERSION="@0@"'.format(meson.project_version()),
  ],
  link_with: hidden_library,
  link_depends: isolated_library,
  dependencies: test_support,
)
test('runtime', runtime)
test('runtime on epoll', runtime, env: {'USBRDMA_BACKEND': 'epoll'})

threads = executable(
  'threads',
  'core/mpmc_queue_test.cpp',
  'io/handle_test.cpp',
  'io/other_loops_test.cpp',
  'io/post_test.cpp',
  'io/task_queue_race_test.cpp',
  'io/task_queue_test.cpp',
  'io/thread_pool_test.cpp',
  dependencies: test_support,
)
test('threads', threads, suite: 'threads')

# It is too long a run for a sanitizer, under which `threads` sends the same traffic in small.
if get_option('b_sanitize') == 'none'
  hundred_million = executable(
    'hundred_million',
    'core/hundred_million.cpp',
    dependencies: usbrdma_dep,
    override_options: ['optimization=2'],
  )
  test('a hundred million items', hundred_million, suite: 'loopless')
endif

test('no co_await in a condition', find_program('support/check_conditions.py'), suite: 'loopless')

subdir('io/relacy')
subdir('verbs')
subdir('protocol')
subdir('protocol/sim')
subdir('lanes/relay')
subdir('lanes/shm')
subdir('channel')
subdir('group')
subdir('storm')
subdir('auth')
subdir('models')

if get_option('tools')
  subdir('cli')
  subdir('nccl_plugin')
  subdir('preload')
endif
