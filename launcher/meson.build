# The tests link these too.
launcher_parsers = files('hostlist.c')

covey_command = executable(
  'covey',
  launcher_parsers,
  files(
    'bench_hosts.c',
    'child.c',
    'cli.c',
    'daemon.c',
    'doctor.c',
    'exec.c',
    'export.c',
    'fleet.c',
    'job_agent.c',
    'launch.c',
    'main.c',
    'options.c',
    'output.c',
    'probe.c',
    'ps.c',
    'run.c',
    'session.c',
    'settings.c',
    'starter.c',
    'stop.c',
    'survey.c',
    'timeline.c',
    'top.c',
    'tree.c',
  ),
  bench_sources,
  dependencies: [covey_internal_dep, bench_libraries],
  install: true,
)

install_man('covey.1')
