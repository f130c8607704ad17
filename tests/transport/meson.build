# What must hold on every backend. rig.h lists the variables that choose the backend and the memory.
transport_suite = executable(
  'test-conformance',
  'rig.c',
  'test_drop.c',
  'test_notify.c',
  'test_plan.c',
  'test_stripes.c',
  'test_transfer.c',
  dependencies: [test_support_dep, covey_internal_dep],
  export_dynamic: true,
)

foreach run : [['shm', 'host'], ['shm', 'caller'], ['tcp', 'caller']]
  test(
    'conformance-@0@-@1@'.format(run[0], run[1]),
    transport_suite,
    env: {'TEST_BACKEND': run[0], 'TEST_LOCAL': run[1], 'TEST_REMOTE': run[1]},
    timeout: 300,
  )
endforeach
