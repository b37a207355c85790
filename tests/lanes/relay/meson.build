relay_simulation = executable('simulation', 'simulation_test.cpp', dependencies: test_support)
test('relays in the simulator', relay_simulation, suite: 'loopless')
