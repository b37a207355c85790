protocol = executable(
  'protocol',
  'absence_test.cpp',
  'absent_peer_test.cpp',
  'bad_input_test.cpp',
  'ending_test.cpp',
  'ready_test.cpp',
  'slow_lane_test.cpp',
  'urgency_test.cpp',
  'wake_test.cpp',
  dependencies: test_support,
)
test('protocol', protocol, suite: 'loopless')
