# bench/run builds each of these when a row first needs it.

executable(
  'workloads',
  'programs/workloads/main.cpp',
  'programs/workloads/cost.cpp',
  'programs/workloads/soak.cpp',
  'programs/workloads/stream.cpp',
  include_directories: '../apps/cli',
  dependencies: precompiled,
)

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
    dependencies: [usbrdma_dep, tbb_dep],
  )
endif

executable('one_host', 'programs/one_host.cpp', dependencies: precompiled)
