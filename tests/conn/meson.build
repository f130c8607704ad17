test(
  'conn',
  executable(
    'test-conn',
    'test_dialer.c',
    'test_encryption.c',
    'test_framer.c',
    'test_handshake.c',
    'test_liveness.c',
    'test_ports.c',
    'test_ring.c',
    'test_tls.c',
    'tls_pair.c',
    dependencies: [test_support_dep, covey_internal_dep, openssl],
  ),
  timeout: 120,
)
