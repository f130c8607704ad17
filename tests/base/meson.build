test(
  'base',
  executable(
    'test-base',
    'test_bounded_table.c',
    'test_child.c',
    'test_clofork.c',
    'test_cpu_quota.c',
    'test_future.c',
    'test_input.c',
    'test_library.c',
    'test_log.c',
    'test_shard.c',
    'test_structures.c',
    'test_wait_list.c',
    dependencies: [test_support_dep, covey_internal_dep],
  ),
  timeout: 300,
)
