test(
  'limits',
  executable(
    'test-limits',
    'test_limits.c',
    c_args: launcher_test_args,
    link_args: '-Wl,--wrap=accept4',
    dependencies: [test_support_dep, covey_internal_dep],
  ),
  depends: [covey_command, subject],
  timeout: 120,
)

# The rest bring their own malloc, which cannot stand beside a sanitizer's or under gcov.
if get_option('b_sanitize') != 'none' or get_option('b_coverage')
  subdir_done()
endif

test(
  'steady',
  executable('test-steady', 'test_steady.c', dependencies: [test_support_dep, covey_dep]),
  timeout: 300,
)

# A copy of the library without pools, so that each small block is a request that can be refused.
# Without optimisation it builds quickly, and its stacks are whole.
sweep = executable(
  'sweep',
  files('fault.c', 'heap.c', 'openssl.c', 'scenario.c', 'sweep.c'),
  files('actors.c', 'doctor.c', 'groups.c', 'jobs.c', 'planted.c', 'tensors.c', 'transport.c'),
  sources,
  public_proto_headers,
  wire_protos,
  c_args: [library_args, '-DPOOL_LARGEST=0', '-g1', '-fno-pie'],
  link_args: '-no-pie',
  link_with: [launcher_parts, proto_objects],
  include_directories: private_includes,
  dependencies: [libraries, loaded_libraries, openssl],
  override_options: ['optimization=0', 'debug=false'],
)

# These reach no other process or transport, so they wait for no timer.
quick_scenarios = ['planted', 'runtime', 'calls', 'tokens', 'executors', 'failures', 'ports']
quick_scenarios += ['join', 'transport', 'checkpoints', 'owners']
test('sweep', sweep, args: quick_scenarios, env: {'COVEY_LEASE': '60s'}, timeout: 300)

# It starts as many runs as keep two CPUs busy.
test('sweep-all', sweep, suite: ['slow', 'shortage'], is_parallel: false, timeout: 900)
