rc_pingpong = executable('rc_pingpong', 'rc_pingpong.cpp', dependencies: precompiled)

job_queue = executable('job_queue', 'job_queue.cpp', dependencies: precompiled)
test('example job_queue', job_queue)
placement = executable('placement', 'placement.cpp', dependencies: precompiled)
test('example placement', placement, args: 'lo')

tour = executable('tour', 'tour.cpp', dependencies: precompiled)
test('example tour', find_program('../tests/channel/tour_test.sh'), args: tour)
test('example tutorial', executable('tutorial', 'tutorial.cpp', dependencies: precompiled))

load_shard = executable(
  'load_shard',
  'load_shard.cpp',
  dependencies: [precompiled, dependency('libsodium'), dependency('libxxhash')],
)

# tests/cli starts the ranks of these.
tensor_parallel = executable('tensor_parallel', 'tensor_parallel.cpp', dependencies: precompiled)
agent_router = executable('agent_router', 'agent_router.cpp', dependencies: precompiled)
symmetric_heap = executable('symmetric_heap', 'symmetric_heap.cpp', dependencies: precompiled)
