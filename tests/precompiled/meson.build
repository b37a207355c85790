# `precompiled` is usbrdma_dep for programs that include most of the library. With -Dprecompile=true
# they share one parse of usbrdma.hpp, and under Clang one copy of its code too.
#
# It is not for a shared library, or for a target that sets its own optimisation, or a macro that the
# library reads.

precompiled = usbrdma_dep
if not get_option('precompile')
  subdir_done()
endif

cpp = meson.get_compiler('cpp')
header = import('fs').copyfile('library.hpp')

# Meson precompiles only within one target, so this repeats the flags that it gives to each.
code_flags = ['-O' + get_option('optimization').replace('plain', '0'), '-pthread']
code_flags += get_option('cpp_args')
if get_option('debug')
  code_flags += '-g'
endif
if get_option('b_sanitize') != 'none'
  code_flags += ['-fsanitize=' + get_option('b_sanitize'), '-fno-omit-frame-pointer']
endif
parse_flags = ['-std=' + get_option('cpp_std'), '-D_FILE_OFFSET_BITS=64', '-I@SOURCE_ROOT@/include']
parse_flags += ['-Wall', '-Wextra', '-Wpedantic'] + (get_option('werror') ? ['-Werror'] : [])
use_flags = ['-include', meson.current_build_dir() / 'library.hpp']
if cpp.get_id() == 'clang'
  parse_flags += ['-fpch-codegen', '-fpch-instantiate-templates']
else
  parse_flags += '-fpch-deps'
  use_flags += '-fpch-deps'
endif

parsed = custom_target(
  input: header,
  output: cpp.get_id() == 'clang' ? 'library.hpp.pch' : 'library.hpp.gch',
  depfile: 'library.d',
  command: [
    cpp.cmd_array(), code_flags, parse_flags, '-MD', '-MF', '@DEPFILE@',
    '-x', 'c++-header', '@INPUT@', '-o', '@OUTPUT@',
  ],
)
products = [header, parsed]
if cpp.get_id() == 'clang'
  products += custom_target(
    input: parsed,
    output: 'library.o',
    command: [
      cpp.cmd_array(), code_flags, '-Wno-unused-command-line-argument',
      '-c', '@INPUT@', '-o', '@OUTPUT@',
    ],
  )
endif

precompiled = declare_dependency(
  sources: products,
  compile_args: use_flags,
  dependencies: usbrdma_dep,
)
