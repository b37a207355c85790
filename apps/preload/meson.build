preload_library = shared_library(
  'usbrdma-preload',
  'descriptor_calls.cpp',
  'epoll_calls.cpp',
  'poll_calls.cpp',
  'process_calls.cpp',
  'socket_calls.cpp',
  'transfer_calls.cpp',
  dependencies: [own_dep, dependency('libsodium'), dependency('dl')],
  gnu_symbol_visibility: 'hidden',
  link_args: '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
  link_depends: 'exports.map',
  install: true,
)
