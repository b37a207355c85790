storm_rank = executable('rank', 'rank.cpp', dependencies: own_dep)
test(
  'random networks and faults',
  python,
  args: ['-B', files('storm.py'), storm_rank, '--seeds', '1', '2', '3', '4'],
)
