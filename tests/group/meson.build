# These need none of the channel.
launch_and_reduce = executable(
  'launch_and_reduce',
  'launch_test.cpp',
  'reduce_test.cpp',
  dependencies: test_support,
)
test('launchers and reductions', launch_and_reduce)

group_sources = [
  '../channel/allocations.cpp',
  'routes_test.cpp',
  'collectives_test.cpp',
  'join_test.cpp',
  'coordinator_test.cpp',
  'failure_test.cpp',
  'close_test.cpp',
  'any_source_test.cpp',
  'error_code_test.cpp',
  'shared_test.cpp',
  'shm_test.cpp',
  'trigger_test.cpp',
  'cables_test.cpp',
  'verbs_test.cpp',
  'heap_test.cpp',
  'heap_failure_test.cpp',
]

mpi_dep = dependency('ompi-c', required: false, include_type: 'system')
mpirun = find_program('mpirun', required: false)
has_mpi = mpi_dep.found() and mpirun.found()

group_tests = executable(
  'group',
  group_sources + (has_mpi ? ['mpi_test.cpp'] : []),
  cpp_args: '-DOMPI_SKIP_MPICXX',
  dependencies: [test_support, verbs_model, mpi_dep],
)
test(
  'groups',
  group_tests,
  args: ['--test-suite-exclude=mpirun,soft-roce', '--source-file-exclude=*failure_test.cpp'],
  suite: 'threads',
  timeout: 60,
)
test(
  'groups that fail',
  group_tests,
  args: '--source-file=*failure_test.cpp',
  suite: 'threads',
  timeout: 60,
)
test(
  'groups in the guest',
  rdma_guest,
  args: [group_tests, '--test-suite=soft-roce', '--no-colors'],
  suite: 'guest',
  timeout: 60,
  is_parallel: false,
  priority: -1,
)

blocks_and_subgroups = executable(
  'blocks_and_subgroups',
  'blocks_test.cpp',
  'exchange_test.cpp',
  'subgroup_test.cpp',
  dependencies: test_support,
)
test('blocks, subgroups and exchanges', blocks_and_subgroups, timeout: 60)

relay_tests = executable('relays', 'relay_test.cpp', dependencies: [test_support, verbs_model])
test('groups that relay', relay_tests, timeout: 120)

if has_mpi
  test(
    'groups under mpirun',
    mpirun,
    args: ['--allow-run-as-root', '--oversubscribe', '-n', '3', group_tests, '--test-suite=mpirun'],
    # Open MPI itself leaks.
    env: {'LSAN_OPTIONS': 'detect_leaks=0'},
  )
else
  test('groups under mpirun', find_program('echo'), args: 'SKIPPED: Open MPI is not installed')
endif
