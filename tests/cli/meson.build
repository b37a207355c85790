tool_helpers = executable(
  'helpers',
  'helpers_test.cpp',
  include_directories: '../../apps/cli',
  dependencies: test_support,
)
test('tool helpers', tool_helpers)

foreach name : [
  'test_main',
  'test_bench',
  'test_keygen',
  'test_tunnel',
  'test_run',
  'test_doctor',
]
  test(
    'tool ' + name.replace('test_', ''),
    python,
    args: ['-B', '-m', 'unittest', name],
    env: {'USBRDMA_TOOL': usbrdma_tool.full_path()},
    workdir: meson.current_source_dir(),
    depends: usbrdma_tool,
  )
endforeach
