# bench/run builds each of these when a row first needs it.

executable(
  'workloads',
  'programs/workloads/main.cpp',
  'programs/workloads/absence.cpp',
  'programs/workloads/answers.cpp',
  'programs/workloads/cost.cpp',
  'programs/workloads/one_buffer.cpp',
  'programs/workloads/ping_pong.cpp',
  'programs/workloads/soak.cpp',
  'programs/workloads/stream.cpp',
  'programs/workloads/token.cpp',
  include_directories: '../apps/cli',
  dependencies: own_dep,
)

executable('verbs_calls', 'programs/verbs_calls.cpp', dependencies: [own_dep, verbs_model])

zeromq_dep = dependency('libzmq', required: false)
if zeromq_dep.found()
  executable('zeromq_rate', 'peers/zeromq_rate.cpp', dependencies: zeromq_dep)
endif

tbb_dep = dependency('tbb', required: false)
queue_peers_found = tbb_dep.found()
foreach header : ['atomic_queue/atomic_queue.h', 'concurrentqueue/concurrentqueue.h']
  queue_peers_found = queue_peers_found and meson.get_compiler('cpp').has_header(header)
endforeach
if queue_peers_found
  executable(
    'queues',
    'programs/queues.cpp',
    # GCC 12 gives this warning inside moodycamel's header.
    cpp_args: meson.get_compiler('cpp').get_supported_arguments('-Wno-stringop-overflow'),
    dependencies: [own_dep, tbb_dep],
  )
endif

executable('delay_line', 'programs/delay_line.cpp')
executable('progress', 'programs/progress.cpp', dependencies: own_dep)
executable('extents', 'programs/extents.cpp', dependencies: own_dep)
executable('writev_blocks', 'peers/writev_blocks.cpp')

executable('echo_server', 'programs/echo_server.cpp', dependencies: own_dep)
executable('echo_load', 'programs/echo_load.cpp', dependencies: libraries)
executable('busy_channels', 'programs/busy_channels.cpp', dependencies: own_dep)
if meson.get_compiler('cpp').has_header('asio.hpp')
  executable('asio_echo', 'peers/asio_echo.cpp', dependencies: dependency('threads'))
endif

executable('one_host', 'programs/one_host.cpp', dependencies: own_dep)

executable('all_reduce', 'programs/all_reduce.cpp', dependencies: own_dep)
executable('decode', 'programs/decode.cpp', dependencies: own_dep)
executable('relay', 'programs/relay.cpp', dependencies: own_dep)

open_mpi_dep = dependency('ompi-c', required: false, include_type: 'system')
if open_mpi_dep.found()
  foreach name : ['mpi_all_reduce', 'mpi_decode']
    executable(name, 'peers' / name + '.cpp', cpp_args: '-DOMPI_SKIP_MPICXX', dependencies: open_mpi_dep)
  endforeach
endif

gloo_dep = meson.get_compiler('cpp').find_library('gloo', required: false)
if gloo_dep.found()
  executable('gloo_all_reduce', 'peers/gloo_all_reduce.cpp', dependencies: [gloo_dep, dependency('threads')])
endif

executable(
  'nccl_host',
  'programs/nccl_host.cpp',
  include_directories: ['../apps/nccl_plugin', '../tests/nccl_plugin'],
  dependencies: dependency('dl'),
)
