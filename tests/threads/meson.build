threads = executable(
  'threads',
  'mpmc_queue_test.cpp',
  'post_test.cpp',
  'task_queue_race_test.cpp',
  'task_queue_test.cpp',
  'thread_pool_test.cpp',
  dependencies: test_support,
)
test('threads', threads, suite: 'threads')

# It is too long a run for a sanitizer, under which `threads` sends the same traffic in small.
if get_option('b_sanitize') == 'none'
  hundred_million = executable(
    'hundred_million',
    'hundred_million.cpp',
    dependencies: usbrdma_dep,
    override_options: ['optimization=2'],
  )
  test('a hundred million items', hundred_million, suite: 'loopless')
endif
