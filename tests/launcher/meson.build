subject = executable('subject', 'subject.c', dependencies: covey_dep)
talker = executable('talker', 'talker.c', dependencies: covey_dep)
saver = executable('saver', 'saver.c', dependencies: covey_dep)
rebuilt_saver = executable('rebuilt-saver', 'saver.c', c_args: '-DBUILD=2', dependencies: covey_dep)

launcher_test_args = [
  '-DTALKER="@0@"'.format(talker.full_path()),
  '-DCOVEY="@0@"'.format(covey_command.full_path()),
  '-DSUBJECT="@0@"'.format(subject.full_path()),
  '-DWEIGHT_SYNC="@0@"'.format(meson.project_build_root() / 'examples/weight_sync/weight_sync'),
  '-DSAVER="@0@"'.format(saver.full_path()),
  '-DREBUILT_SAVER="@0@"'.format(rebuilt_saver.full_path()),
  '-DRECOVERY="@0@"'.format(recovery.full_path()),
  '-DBUILD_ROOT="@0@"'.format(meson.project_build_root()),
  '-DSOURCE_ROOT="@0@"'.format(meson.project_source_root()),
]

launcher_tests = executable(
  'test-launcher',
  files(
    'alike.c',
    'command.c',
    'daemon.c',
    'debugger.c',
    'doctor_advice.c',
    'exec.c',
    'hostlist.c',
    'inspect.c',
    'jobs.c',
    'keys.c',
    'output.c',
    'placement.c',
    'ports.c',
    'run.c',
    'scontrol.c',
    'signals.c',
    'strangers.c',
    'torchrun.c',
  ),
  link_with: launcher_parts,
  c_args: launcher_test_args,
  dependencies: [covey_internal_dep, test_support_dep],
)
test('launcher', launcher_tests, depends: [covey_command, subject, talker, saver, rebuilt_saver], timeout: 200)

doctor_tests = executable(
  'test-doctor',
  files('doctor.c', 'jobs.c'),
  c_args: launcher_test_args,
  dependencies: [covey_internal_dep, test_support_dep],
)
test('doctor', doctor_tests, args: ['--filter', 'doctor/*'], depends: covey_command, timeout: 120)
test(
  'doctor-verbs',
  doctor_tests,
  args: ['--filter', 'softroce/*', '--jobs=1'],
  depends: covey_command,
  suite: 'verbs',
  is_parallel: false,
  timeout: 300,
)
if nvcc.found()
  test(
    'standin-doctor',
    doctor_tests,
    args: ['--filter', 'standin/*'],
    env: [cuda_standin_path],
    depends: [covey_command, cuda_standin],
    timeout: 120,
  )
endif

cluster_tests = executable(
  'test-cluster',
  files('allocation.c', 'capture.c', 'cluster.c', 'jobs.c', 'logins.c', 'preemption.c'),
  link_with: launcher_parts,
  c_args: launcher_test_args,
  dependencies: [covey_internal_dep, test_support_dep, openssl],
)
test(
  'launcher-cluster',
  cluster_tests,
  args: '--jobs=1',
  depends: [covey_command, subject, recovery],
  suite: 'cluster',
  timeout: 300,
)
