group_job = executable(
  'group-job',
  files('job.c', 'plain.c', 'property.c', 'scenarios.c'),
  protoc_generator.process('job.proto'),
  include_directories: private_includes,
  dependencies: [covey_dep, cc.find_library('m')],
)
group_tests = executable('test-group', 'test_group.c', dependencies: [covey_dep, test_support_dep])
group_needs = {
  'env': ['TEST_BUILD=' + meson.project_build_root()],
  'depends': [group_job, data_parallel, covey_command],
  'timeout': 300,
}

test('group', group_tests, args: ['--filter', '@(collectives|groups|data_parallel)/*'], kwargs: group_needs)
foreach needs : ['verbs', 'cluster', 'gpu']
  test('group-' + needs, group_tests, args: ['--filter', needs + '/*'], suite: needs, kwargs: group_needs)
endforeach
if nvcc.found()
  test(
    'standin-group',
    group_tests,
    args: ['--filter', 'standin/*'],
    env: [group_needs['env'], cuda_standin_path],
    depends: [group_job, cuda_standin],
    timeout: 300,
  )
endif
