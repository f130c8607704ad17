subject = executable('subject', 'subject.c', dependencies: covey_dep)

launcher_test_args = [
  '-DCOVEY="@0@"'.format(covey_command.full_path()),
  '-DSUBJECT="@0@"'.format(subject.full_path()),
  '-DWEIGHT_SYNC="@0@"'.format(meson.project_build_root() / 'examples/weight_sync/weight_sync'),
  '-DSOURCE_ROOT="@0@"'.format(meson.project_source_root()),
]

launcher_tests = executable(
  'test-launcher',
  files(
    'command.c',
    'daemon.c',
    'exec.c',
    'hostlist.c',
    'inspect.c',
    'jobs.c',
    'placement.c',
    'run.c',
    'strangers.c',
  ),
  link_with: launcher_parts,
  c_args: launcher_test_args,
  dependencies: [covey_internal_dep, test_support_dep],
)
test('launcher', launcher_tests, depends: [covey_command, subject], timeout: 200)

cluster_tests = executable(
  'test-cluster',
  files('cluster.c', 'jobs.c'),
  c_args: launcher_test_args,
  dependencies: [covey_internal_dep, test_support_dep],
)
test(
  'launcher-cluster',
  cluster_tests,
  args: '--jobs=1',
  depends: [covey_command, subject],
  suite: 'cluster',
  timeout: 300,
)
