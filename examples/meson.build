rc_pingpong = executable('rc_pingpong', 'rc_pingpong.cpp', dependencies: usbrdma_dep)

job_queue = executable('job_queue', 'job_queue.cpp', dependencies: usbrdma_dep)
test('example: job_queue', job_queue)
placement = executable('placement', 'placement.cpp', dependencies: usbrdma_dep)
test('example: placement', placement, args: 'lo')

tour = executable('tour', 'tour.cpp', dependencies: usbrdma_dep)
test('example: tour', find_program('../tests/channel/tour_test.sh'), args: tour)
