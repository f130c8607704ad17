# Random layouts and the values that belong in them, which the weight sync's tests use too.
tensor_test_sources = files('model.c')

tensors_tests = executable(
  'test-tensors',
  files(
    'checkpoint.c',
    'damaged.c',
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

# These run on the host, on a GPU, and on the stand-in for one.
sweep_tests = executable(
  'test-sweep',
  files('cast.c', 'patch.c', 'sweep.c', 'sweep_case.c'),
  dependencies: [covey_internal_dep, test_support_dep],
)
test('tensors-sweep', sweep_tests, timeout: 200)
test(
  'tensors-sweep-gpu',
  sweep_tests,
  args: '--jobs=3',
  env: ['TEST_MEMORY=gpu'],
  suite: 'gpu',
  timeout: 600,
)
if nvcc.found()
  test(
    'standin-tensors-sweep',
    sweep_tests,
    env: ['TEST_MEMORY=gpu', cuda_standin_path],
    depends: cuda_standin,
    timeout: 200,
  )
endif
