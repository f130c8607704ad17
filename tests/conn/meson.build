test(
  'conn',
  executable(
    'test-conn',
    'test_handshake.c',
    dependencies: [test_support_dep, covey_internal_dep],
  ),
  timeout: 120,
)
