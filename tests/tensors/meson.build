# Random layouts and the values that belong in them, which the weight sync's tests use too.
tensor_test_sources = files('model.c')

tensors_tests = executable(
  'test-tensors',
  files(
    'checkpoint.c',
    'damaged.c',
    'digest.c',
    'directory.c',
    'overlap.c',
    'reshard.c',
    'fetch_plan.c',
    'save.c',
    'set.c',
    'shard.c',
  ),
  tensor_test_sources,
  dependencies: [covey_internal_dep, test_support_dep],
)
test('tensors', tensors_tests, timeout: 200)
