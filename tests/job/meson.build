job_proc = executable('proc', 'proc.c', dependencies: [probe_dep, covey_dep])
job_args = [
  '-DPROC_PROGRAM="@0@"'.format(job_proc.full_path()),
  '-DHELLO_PROGRAM="@0@"'.format(hello.full_path()),
  '-DSERVER_PROGRAM="@0@"'.format(param_server.full_path()),
  '-DPOOL_PROGRAM="@0@"'.format(worker_pool.full_path()),
]
job_dependencies = [test_support_dep, probe_dep, covey_internal_dep]

test(
  'job',
  executable(
    'test-job',
    probe_tests,
    'rig.c',
    'test_bounds.c',
    'test_frames.c',
    'test_listeners.c',
    'test_main.c',
    'test_mesh.c',
    'test_reports.c',
    'test_resources.c',
    'test_services.c',
    'test_supervision.c',
    'test_tree.c',
    'test_view.c',
    c_args: job_args,
    dependencies: job_dependencies,
  ),
  depends: [job_proc, hello, param_server, worker_pool],
  timeout: 600,
)

test(
  'job-scale',
  executable(
    'test-job-scale',
    '../actor/rig.c',
    'rig.c',
    'test_scale.c',
    c_args: job_args,
    dependencies: job_dependencies,
  ),
  args: '--jobs=1',
  env: {'MALLOC_PERTURB_': '0'}, # filling 50 GB would take longer than the test
  depends: job_proc,
  suite: 'slow',
  is_parallel: false,
  timeout: 600,
)
