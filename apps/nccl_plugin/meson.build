# An engine's container has libibverbs, whose providers must match it, but seldom the others.
plugin_deps = [
  dependency('liburing', static: true),
  dependency('libsodium', static: true),
  own_dep,
]
plugin_link_args = [
  # The host may unload the library between communicators, and the plugin's threads live on.
  '-Wl,-z,nodelete',
  '-Wl,--version-script=' + meson.current_source_dir() / 'exports.map',
]

nccl_plugin = shared_library(
  'nccl-net-usbrdma',
  'plugin.cpp',
  dependencies: plugin_deps,
  gnu_symbol_visibility: 'hidden',
  link_args: plugin_link_args,
  link_depends: 'exports.map',
  install: true,
)

# ldconfig indexes a library by its SONAME, so RCCL would not find a link or a copy.
rccl_plugin = shared_library(
  'rccl-net-usbrdma',
  objects: nccl_plugin.extract_all_objects(recursive: false),
  dependencies: plugin_deps,
  link_args: plugin_link_args,
  link_depends: 'exports.map',
  link_language: 'cpp',
  install: true,
)
