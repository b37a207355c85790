models = executable(
  'models',
  'files_test.cpp',
  'pull_test.cpp',
  'store_test.cpp',
  'sync_test.cpp',
  dependencies: [test_support, dependency('libxxhash')],
)
test('models', models)
