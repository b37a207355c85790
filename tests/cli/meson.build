foreach name : [
  'test_main',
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
