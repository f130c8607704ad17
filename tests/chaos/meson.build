chaos_job = executable(
  'chaos-job',
  files(
    'board.c',
    'job/exercise.c',
    'job/keeper.c',
    'job/lender.c',
    'job/listener.c',
    'job/main.c',
    'job/member.c',
    'job/mover.c',
    'job/seat.c',
    'job/syncer.c',
    'job/talker.c',
  ),
  protoc_generator.process('chaos.proto'),
  include_directories: private_includes,
  dependencies: covey_dep,
)

chaos_director = executable(
  'chaos',
  files(
    'board.c',
    'director/census.c',
    'director/events.c',
    'director/faults.c',
    'director/harm.c',
    'director/main.c',
    'director/process.c',
    'director/round.c',
    'director/steady.c',
    'director/strangers.c',
    'director/waits.c',
  ),
  c_args: [
    '-DCOVEY="@0@"'.format(covey_command.full_path()),
    '-DJOB="@0@"'.format(chaos_job.full_path()),
  ],
  include_directories: private_includes,
  dependencies: covey_dep,
)

foreach name, run : {
  'cluster': ['cluster', ['--seconds', '10', '--hosts', 'many', '--links', 'auto']],
  'cluster-tcp': ['cluster', ['--seconds', '5', '--hosts', 'many', '--links', 'tcp']],
  'spare': ['cluster', ['--seconds', '10', '--hosts', 'spare']],
  'one-host': ['cluster', ['--seconds', '5', '--hosts', 'one', '--links', 'auto']],
  'verbs': ['verbs', ['--seconds', '8']],
}
  test(
    'chaos-' + name,
    chaos_director,
    args: run[1],
    suite: run[0],
    depends: [chaos_job, covey_command],
    is_parallel: false,
    timeout: 300,
  )
endforeach
