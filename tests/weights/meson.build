weights_job = executable(
  'weights-job',
  'job.c',
  protoc_generator.process('job.proto'),
  dependencies: covey_dep,
)
weights_programs = [weights_job, weight_sync, rl_loop, kv_prefill, kv_decode, covey_command]
weights_env = {'TEST_BUILD': meson.project_build_root(), 'TEST_SOURCE': meson.project_source_root()}

weights_tests = executable(
  'test-weights',
  files(
    'buffer.c',
    'casts.c',
    'churn.c',
    'crowded.c',
    'deltas.c',
    'ends.c',
    'examples.c',
    'layouts.c',
    'memory.c',
    'origin.c',
    'recovery.c',
    'rig.c',
    'sync.c',
  ),
  tensor_test_sources,
  dependencies: [covey_dep, test_support_dep],
)
test('weights', weights_tests, env: weights_env, depends: weights_programs, timeout: 300)

weights_far_tests = executable('test-weights-far', 'far.c', dependencies: [covey_dep, test_support_dep])
foreach needs : ['verbs', 'cluster']
  test(
    'weights-' + needs,
    weights_far_tests,
    args: ['--filter', needs + '/*'],
    suite: needs,
    env: weights_env,
    depends: weights_programs,
    timeout: 300,
  )
endforeach

weights_gpu_tests = executable(
  'test-weights-gpu',
  files('ends.c', 'gpu.c', 'rig.c'),
  dependencies: [covey_dep, test_support_dep],
)
test('weights-gpu', weights_gpu_tests, suite: 'gpu', timeout: 300)
if nvcc.found()
  test('standin-weights', weights_gpu_tests, env: [cuda_standin_path], depends: cuda_standin, timeout: 300)
endif

test(
  'weights-python',
  find_program('with-python'),
  args: [files('against_python.py'), weight_sync, weights_job],
  env: {'BUILD_DIR': meson.project_build_root()},
  suite: 'slow',
  timeout: 300,
)
