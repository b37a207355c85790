project(
  'usbrdma',
  'cpp',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>= 1.0',
  # Most of a translation unit's time goes on the headers, so each target is built as one.
  default_options: [
    'cpp_std=c++20',
    'warning_level=3',
    'buildtype=release',
    'unity=on',
    'unity_size=1000',
    'pkgconfig.relocatable=true',
  ],
)

# GCC 12 gives this warning for each coroutine in a unity build that holds a lambda.
add_project_arguments(
  meson.get_compiler('cpp').get_supported_arguments('-Wno-subobject-linkage'),
  language: 'cpp',
)

# rdma-core is always the system's, because a device's provider library must match it.
libraries = [
  dependency('liburing', version: '>= 2.3'),
  dependency('libibverbs', allow_fallback: false),
  dependency('threads'),
]
usbrdma_dep = declare_dependency(include_directories: 'include', dependencies: libraries)
meson.override_dependency('usbrdma', usbrdma_dep)

separate = '-DUSBRDMA_SEPARATE_COMPILATION'
installs_library = not (meson.is_subproject() or get_option('header_only') or get_option('python'))
usbrdma_library = static_library(
  'usbrdma',
  'src/usbrdma.cpp',
  cpp_args: separate,
  dependencies: usbrdma_dep,
  override_options: ['cpp_std=c++20', 'unity=off'],
  build_by_default: installs_library,
  install: installs_library,
)
usbrdma_compiled_dep = declare_dependency(
  compile_args: separate,
  link_with: usbrdma_library,
  dependencies: usbrdma_dep,
)
meson.override_dependency('usbrdma-compiled', usbrdma_compiled_dep)

if meson.is_subproject()
  subdir_done()
endif

# What the tool, the plugin, the examples, the benchmarks and the tests are built with.
own_dep = get_option('header_only') ? usbrdma_dep : usbrdma_compiled_dep

# pip decides where a wheel's folders go, so there the library of `exec` lies beside the tool.
preload_dir = get_option(get_option('python') ? 'bindir' : 'libdir')

# A wheel holds the package and the tool, and nothing else.
if get_option('python')
  subdir('apps/cli')
  subdir('apps/preload')
  subdir('python')
  subdir_done()
endif

subdir('packaging')
if get_option('tools')
  subdir('apps/cli')
  subdir('apps/nccl_plugin')
  subdir('apps/preload')
endif
if get_option('examples')
  subdir('examples')
endif
if get_option('bench') or get_option('tests')
  subdir('tests/verbs/model')
endif
if get_option('bench')
  subdir('bench')
endif
if get_option('tests')
  subdir('tests')
endif
