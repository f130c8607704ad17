test('unit-test-example', executable('unit_test', 'unit_test.c', dependencies: covey_dep))
