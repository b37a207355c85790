# It does not use the library: it is a plain program, which runs under `usbrdma exec`.
# ThreadSanitizer cannot check it, since it sees no lock that is taken inside a blocking call.
socket_calls = executable(
  'socket_calls',
  'blocking_test.cpp',
  'connect_test.cpp',
  'random_calls_test.cpp',
  'readiness_test.cpp',
  dependencies: test_support,
)
test(
  'socket calls under exec',
  usbrdma_tool,
  args: ['exec', '--ports', '7100-7199', '--', socket_calls],
  depends: preload_library,
  suite: 'loopless',
)

# A library with a sanitizer cannot be loaded into programs that have none.
if get_option('b_sanitize') == 'none'
  test(
    'programs under exec',
    python,
    args: ['-B', '-m', 'unittest', 'test_exec'],
    env: {
      'USBRDMA_TOOL': usbrdma_tool.full_path(),
      'PYTHONPATH': meson.current_source_dir() / '../cli',
    },
    workdir: meson.current_source_dir(),
    depends: [usbrdma_tool, preload_library],
    suite: 'loopless',
    timeout: 60,
  )
endif
