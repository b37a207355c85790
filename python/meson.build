interpreter = import('python').find_installation(pure: false)

# nanobind's package holds its sources, which each extension compiles for itself.
nanobind = run_command(
  interpreter,
  ['-c', 'import nanobind; print(nanobind.__path__[0])'],
  check: true,
).stdout().strip()
nanobind_dep = declare_dependency(
  compile_args: [
    '-isystem' + nanobind / 'include',
    '-isystem' + nanobind / 'ext/robin_map/include',
  ],
  dependencies: interpreter.dependency(include_type: 'system'),
)
nanobind_library = static_library(
  'nanobind',
  nanobind / 'src/nb_combined.cpp',
  cpp_args: '-fno-strict-aliasing',
  dependencies: nanobind_dep,
  gnu_symbol_visibility: 'hidden',
  override_options: ['warning_level=0', 'werror=false', 'unity=off'],
)

interpreter.extension_module(
  '_core',
  'extension/channel.cpp',
  'extension/group.cpp',
  'extension/models.cpp',
  'extension/module.cpp',
  dependencies: [tool_deps, nanobind_dep],
  link_with: nanobind_library,
  link_args: '-Wl,--exclude-libs,ALL',
  install: true,
  subdir: 'usbrdma',
)
install_subdir('usbrdma', install_dir: interpreter.get_install_dir(), exclude_directories: ['__pycache__', 'torch/__pycache__'])
interpreter.install_sources('usbrdma_autoload.py')
