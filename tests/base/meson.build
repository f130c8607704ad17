test(
  'base',
  executable(
    'test-base',
    'test_future.c',
    'test_handshake.c',
    'test_input.c',
    'test_log.c',
    'test_structures.c',
    dependencies: [test_support_dep, covey_internal_dep],
  ),
  timeout: 300,
)
