auth_test = executable(
  'auth',
  'key_file_test.cpp',
  'shared_key_test.cpp',
  dependencies: [test_support, dependency('libsodium')],
)
test('auth', auth_test)
