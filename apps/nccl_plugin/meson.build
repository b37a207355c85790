nccl_plugin = shared_library(
  'nccl-net-usbrdma',
  'plugin.cpp',
  dependencies: [own_dep, dependency('libsodium')],
  gnu_symbol_visibility: 'hidden',
  # The host may unload the library between communicators, and the plugin's thread lives on.
  link_args: ['-Wl,-z,nodelete', '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map'],
  link_depends: 'exports.map',
  install: true,
)

install_symlink(
  'librccl-net-usbrdma.so',
  pointing_to: 'libnccl-net-usbrdma.so',
  install_dir: get_option('libdir'),
)
