# What `meson install` puts beside the tool: the headers, the files that find them and the compiled
# library, and the tool's systemd units and shell completion.

install_subdir('../include/usbrdma', install_dir: get_option('includedir'))

pkgconfig = import('pkgconfig')
pkgconfig.generate(
  name: 'usbrdma',
  description: 'One channel over every link between two machines',
  requires: ['liburing >= 2.3', 'libibverbs'],
  libraries: '-pthread',
  extra_cflags: '-pthread',
  install_dir: get_option('datadir') / 'pkgconfig',
)
if installs_library
  pkgconfig.generate(
    name: 'usbrdma-compiled',
    description: 'usbrdma, with its non-template code in a static library',
    requires: 'usbrdma = ' + meson.project_version(),
    libraries: ['-L${libdir}', '-lusbrdma'],
    extra_cflags: separate,
  )
endif

cmake_folder = get_option('datadir') / 'cmake/usbrdma'
cmake_values = {'VERSION': meson.project_version(), 'HAS_LIBRARY': installs_library.to_int()}
foreach name, folder : {'TO_INCLUDE': get_option('includedir'), 'TO_LIB': get_option('libdir')}
  cmake_values += {
    name: run_command(
      'realpath',
      '--canonicalize-missing',
      '--no-symlinks',
      '--relative-to', get_option('prefix') / cmake_folder,
      get_option('prefix') / folder,
      check: true,
    ).stdout().strip(),
  }
endforeach
foreach name : ['usbrdma-config.cmake', 'usbrdma-config-version.cmake']
  configure_file(
    input: name + '.in',
    output: name,
    configuration: cmake_values,
    install_dir: cmake_folder,
  )
endforeach

if get_option('tools')
  tool_path = get_option('prefix') / get_option('bindir') / 'usbrdma'
  foreach name : ['usbrdma-serve@.service', 'usbrdma-exec@.service']
    configure_file(
      input: name + '.in',
      output: name,
      configuration: {'TOOL': tool_path.replace('%', '%%')},
      install_dir: 'lib/systemd/system',  # systemd does not look in lib64 or a multiarch folder.
    )
  endforeach
  install_data(
    'usbrdma.bash',
    rename: 'usbrdma',
    install_dir: get_option('datadir') / 'bash-completion/completions',
  )
endif
