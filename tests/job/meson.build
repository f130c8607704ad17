job_proc = executable('proc', 'proc.c', dependencies: [probe_dep, covey_dep])
joiner = executable('joiner', 'joiner.c', dependencies: covey_internal_dep)
crasher = executable('crasher', 'crasher.c', dependencies: covey_dep)
job_args = [
  '-DJOINER_PROGRAM="@0@"'.format(joiner.full_path()),
  '-DCRASHER_PROGRAM="@0@"'.format(crasher.full_path()),
  '-DPROC_PROGRAM="@0@"'.format(job_proc.full_path()),
  '-DHELLO_PROGRAM="@0@"'.format(hello.full_path()),
  '-DSERVER_PROGRAM="@0@"'.format(param_server.full_path()),
  '-DPOOL_PROGRAM="@0@"'.format(worker_pool.full_path()),
]
job_dependencies = [test_support_dep, probe_dep, covey_internal_dep]

test_job = executable(
  'test-job',
  probe_tests,
  'rig.c',
  'test_answers.c',
  'test_bounds.c',
  'test_crash.c',
  'test_fail_fast.c',
  'test_forks.c',
  'test_frames.c',
  'test_links.c',
  'test_listeners.c',
  'test_locks.c',
  'test_main.c',
  'test_mesh.c',
  'test_order.c',
  'test_own_mesh.c',
  'test_recovery.c',
  'test_reduce.c',
  'test_reports.c',
  'test_resources.c',
  'test_services.c',
  'test_supervision.c',
  'test_tree.c',
  'test_view.c',
  c_args: job_args,
  dependencies: job_dependencies,
)
job_programs = [job_proc, joiner, crasher, hello, param_server, worker_pool]
test('job', test_job, depends: job_programs, timeout: 600)

# In those, most links stay on their Unix sockets. The guarantees must hold on the other kinds too.
foreach name, env : {'tcp': {'COVEY_LINKS': 'tcp'}, 'rings': {'TEST_RINGS': '1'}}
  test(
    'job-' + name,
    test_job,
    args: ['--filter', '@(calls|ports|stop|kill|failure|pressure|mesh|order|supervision)/*'],
    env: env,
    depends: job_programs,
    timeout: 600,
  )
endforeach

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
