harness_tests = executable('test-bench', 'harness.c', dependencies: [test_support_dep, covey_dep])
made_up = executable(
  'made-up-bench',
  'made_up.c',
  bench_harness,
  dependencies: covey_internal_dep,
)
test('bench', harness_tests, env: {'BENCH': made_up.full_path()}, depends: made_up)
test('workloads', covey_command, args: ['bench', '--quick'], suite: 'slow', timeout: 120)
test(
  'workloads-on-request',
  covey_command,
  args: ['bench', '--quick', 'call_during_message', 'call_during_write', 'cast_64x8', 'growth', 'plan_growth'],
  suite: 'slow',
  timeout: 120,
)
test('comparison', find_program('python3'), args: files('comparison.py'))
