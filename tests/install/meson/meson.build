project('two_lanes', 'cpp', default_options: ['cpp_std=c++20', 'buildtype=plain'])

executable('dependencies', 'dependencies.cpp', dependencies: dependency('usbrdma'))
executable(
  'two_lanes',
  'two_lanes.cpp',
  dependencies: dependency('usbrdma-compiled'),
  build_by_default: false,
)
