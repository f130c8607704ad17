verbs_test_deps = [covey_internal_dep, test_support_dep]

test(
  'verbs-choice',
  executable(
    'test-verbs-choice',
    files('gid.c', 'pairing.c', 'topology.c'),
    dependencies: verbs_test_deps,
  ),
)

wrapped = []
foreach name : ['access', 'ibv_fork_init', 'ibv_free_device_list', 'ibv_get_device_list', 'ibv_is_fork_initialized']
  wrapped += '-Wl,--wrap=' + name
endforeach
test(
  'verbs-fork',
  executable('test-verbs-fork', 'fork.c', dependencies: verbs_test_deps, link_args: wrapped),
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

verbs_tests = executable(
  'test-verbs',
  files('doctor.c', 'faults.c', 'lanes.c', 'rig.c'),
  dependencies: verbs_test_deps,
  link_args: wrapped,
)

# With the conformance suite, so that one guest serves both. The first's tests break its links, and
# so go one at a time. A large transfer is three batches; lanes.c has the longest message.
test(
  'verbs',
  find_program('sh'),
  args: ['-c', '"$0" --jobs 1; first=$?; "$1" --jobs 2 && exit $first', verbs_tests, transport_suite],
  env: {
    'TEST_BACKEND': 'verbs',
    'TEST_LOCAL': 'host',
    'TEST_REMOTE': 'caller',
    'TEST_LARGE': '3',
    'TEST_ROUNDS': '54',
  },
  suite: 'verbs',
  is_parallel: false,
  timeout: 600,
)
