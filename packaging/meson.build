# What `meson install` puts beside the tool: the headers, and the files that find them.

install_subdir('../include/usbrdma', install_dir: get_option('includedir'))

import('pkgconfig').generate(
  name: 'usbrdma',
  description: 'One channel over every link between two machines',
  requires: ['liburing >= 2.3', 'libibverbs'],
  libraries: '-pthread',
  extra_cflags: '-pthread',
  install_dir: get_option('datadir') / 'pkgconfig',
)

cmake_folder = get_option('datadir') / 'cmake/usbrdma'
cmake_values = {
  'VERSION': meson.project_version(),
  'TO_INCLUDE': run_command(
    'realpath',
    '--canonicalize-missing',
    '--no-symlinks',
    '--relative-to', get_option('prefix') / cmake_folder,
    get_option('prefix') / get_option('includedir'),
    check: true,
  ).stdout().strip(),
}
foreach name : ['usbrdma-config.cmake', 'usbrdma-config-version.cmake']
  configure_file(
    input: name + '.in',
    output: name,
    configuration: cmake_values,
    install_dir: cmake_folder,
  )
endforeach
