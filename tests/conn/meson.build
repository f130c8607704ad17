test(
  'conn',
  executable(
    'test-conn',
    'test_framer.c',
    'test_handshake.c',
    'test_liveness.c',
    dependencies: [test_support_dep, covey_internal_dep],
  ),
  timeout: 120,
)
