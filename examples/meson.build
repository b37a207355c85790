rc_pingpong = executable('rc_pingpong', 'rc_pingpong.cpp', dependencies: own_dep)

job_queue = executable('job_queue', 'job_queue.cpp', dependencies: own_dep)
test('example job_queue', job_queue)
placement = executable('placement', 'placement.cpp', dependencies: own_dep)
test('example placement', placement, args: 'lo')

tour = executable('tour', 'tour.cpp', dependencies: own_dep)
test('example tour', find_program('../tests/channel/tour_test.sh'), args: tour)
test('example tutorial', executable('tutorial', 'tutorial.cpp', dependencies: own_dep))

test('example kv_service', executable('kv_service', 'kv_service.cpp', dependencies: own_dep), suite: 'threads')
if meson.get_compiler('cpp').has_header('asio.hpp')
  test('example inside_asio', executable('inside_asio', 'inside_asio.cpp', dependencies: own_dep))
else
  test('example inside_asio', find_program('echo'), args: 'SKIPPED: Asio is not installed')
endif

load_shard = executable(
  'load_shard',
  'load_shard.cpp',
  dependencies: [own_dep, dependency('libsodium'), dependency('libxxhash')],
)

# tests/cli starts the ranks of these.
tensor_parallel = executable('tensor_parallel', 'tensor_parallel.cpp', dependencies: own_dep)
agent_router = executable('agent_router', 'agent_router.cpp', dependencies: own_dep)
symmetric_heap = executable('symmetric_heap', 'symmetric_heap.cpp', dependencies: own_dep)
