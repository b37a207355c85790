# Relacy runs threads as fibers on an allocator of its own, which sanitizers cannot follow.
if get_option('b_sanitize') == 'none'
  if meson.get_compiler('cpp').has_header('relacy/relacy.hpp')
    relacy = executable(
      'relacy',
      'main.cpp',
      cpp_args: '-U_FORTIFY_SOURCE',  # Its fibers switch stacks with longjmp.
      dependencies: usbrdma_dep,
      override_options: ['optimization=g'],
    )
    test('queues and hand-over under Relacy', relacy, suite: 'loopless')
  else
    test('queues and hand-over under Relacy', find_program('echo'), args: 'SKIPPED: Relacy is not installed')
  endif
endif
