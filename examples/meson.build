rc_pingpong = executable('rc_pingpong', 'rc_pingpong.cpp', dependencies: usbrdma_dep)
