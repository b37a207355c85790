project('two_lanes', 'cpp', default_options: ['cpp_std=c++20', 'buildtype=plain'])

executable('two_lanes', 'two_lanes.cpp', dependencies: dependency('usbrdma'))
