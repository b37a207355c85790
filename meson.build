project(
  'usbrdma',
  'cpp',
  version: '0.1.0',
  license: 'MIT',
  meson_version: '>= 1.0',
  default_options: ['cpp_std=c++20', 'warning_level=3', 'buildtype=release'],
)

usbrdma_dep = declare_dependency(
  include_directories: 'include',
  dependencies: [dependency('liburing', version: '>= 2.3'), dependency('libibverbs'), dependency('threads')],
)
meson.override_dependency('usbrdma', usbrdma_dep)

# GCC 12 gives this warning for each coroutine in a unity build that holds a lambda.
add_project_arguments(
  meson.get_compiler('cpp').get_supported_arguments('-Wno-subobject-linkage'),
  language: 'cpp',
)

if not meson.is_subproject() and get_option('tests')
  subdir('tests')
endif
