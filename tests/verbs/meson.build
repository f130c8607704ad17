verbs_test_deps = [covey_internal_dep, test_support_dep]

test(
  'verbs-choice',
  executable(
    'test-verbs-choice',
    files('gid.c', 'pairing.c', 'topology.c'),
    dependencies: verbs_test_deps,
  ),
)

# See rig.h.
wrapped = []
foreach name : [
  'covey_lane_failed',
  'gpu_allocation_of',
  'gpu_export_dmabuf',
  'gpu_flush_nic_writes',
  'gpu_prepare_for_nic',
  'ibv_create_qp',
  'ibv_query_device',
  'ibv_reg_dmabuf_mr',
  'ibv_reg_mr_iova2',
]
  wrapped += '-Wl,--wrap=' + name
endforeach

# One at a time, since tests break the guest's links.
test(
  'verbs',
  executable(
    'test-verbs',
    files('doctor.c', 'faults.c', 'lanes.c', 'rig.c'),
    dependencies: verbs_test_deps,
    link_args: wrapped,
  ),
  args: ['--jobs', '1'],
  suite: 'verbs',
  is_parallel: false,
  timeout: 600,
)

test(
  'conformance-verbs',
  transport_suite,
  args: ['--jobs', '2'],
  env: {'TEST_BACKEND': 'verbs', 'TEST_LOCAL': 'host', 'TEST_REMOTE': 'caller', 'TEST_LARGE': '9'},
  suite: 'verbs',
  is_parallel: false,
  timeout: 600,
)
