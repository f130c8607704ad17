rig = static_library('transport-rig', 'rig.c', dependencies: [criterion, covey_internal_dep.partial_dependency(includes: true, sources: true)])
transport_test_deps = [declare_dependency(link_with: rig), test_support_dep, covey_internal_dep]

# What must hold on every backend. rig.h lists the variables that choose the backend and the memory.
transport_suite = executable(
  'test-conformance',
  'test_drop.c',
  'test_notify.c',
  'test_plan.c',
  'test_shortcut.c',
  'test_stripes.c',
  'test_transfer.c',
  dependencies: transport_test_deps,
  export_dynamic: true,
)

foreach run : [['shm', 'host'], ['shm', 'caller'], ['tcp', 'caller'], ['procmem', 'host']]
  variables = {'TEST_BACKEND': run[0], 'TEST_LOCAL': run[1], 'TEST_REMOTE': run[1]}
  if run[0] == 'procmem'
    variables += {'COVEY_BACKEND_LIBRARIES': example_backend.full_path()}
  endif
  name = '-'.join(run)
  test('conformance-' + name, transport_suite, env: variables, depends: example_backend, timeout: 300)
  if run[0] != 'procmem'
    test(
      'rounds-' + name,
      transport_suite,
      args: ['--filter', 'drop/rounds*'],
      env: variables + {'TEST_ROUNDS': '10000'},
      suite: 'slow',
      timeout: 300,
    )
  endif
endforeach

test(
  'conformance-tcp-encrypted',
  transport_suite,
  env: {'TEST_BACKEND': 'tcp', 'TEST_LOCAL': 'caller', 'TEST_REMOTE': 'caller', 'COVEY_ENCRYPTION': 'required'},
  timeout: 300,
)

transport_tests = executable(
  'test-transport',
  'proxy.c',
  'test_bad_memory.c',
  'test_buffers.c',
  'test_disconnect.c',
  'test_encryption.c',
  'test_endpoints.c',
  'test_leftovers.c',
  'test_link_abort.c',
  'test_snapshots.c',
  'test_tcp.c',
  dependencies: transport_test_deps,
)
test('transport', transport_tests, timeout: 300)
test(
  'bad-memory-encrypted',
  transport_tests,
  args: ['--filter', 'bad_memory/*'],
  env: {'COVEY_ENCRYPTION': 'required'},
  timeout: 300,
)

test(
  'transport-hosts',
  executable('test-transport-hosts', 'test_hosts.c', dependencies: transport_test_deps),
  suite: 'cluster',
  is_parallel: false,
  timeout: 120,
)
