# bench/run builds each of these when a row first needs it.

zeromq_dep = dependency('libzmq', required: false)
if zeromq_dep.found()
  executable('zeromq_rate', 'peers/zeromq_rate.cpp', dependencies: zeromq_dep)
endif
