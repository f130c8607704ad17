verbs_tests = executable(
  'test-verbs',
  files('gid.c', 'topology.c'),
  dependencies: [covey_internal_dep, test_support_dep],
)
test('verbs-choice', verbs_tests)
