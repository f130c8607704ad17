# The tests link this too.
launcher_parts = static_library(
  'launcher-parts',
  files(
    'child.c',
    'cli.c',
    'daemon.c',
    'doctor.c',
    'exec.c',
    'export.c',
    'fleet.c',
    'fleet_starters.c',
    'hostlist.c',
    'job_agent.c',
    'launch.c',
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
  dependencies: covey_internal_dep.partial_dependency(compile_args: true, includes: true, sources: true),
)

covey_command = executable(
  'covey',
  files('bench_hosts.c', 'main.c'),
  bench_sources,
  link_with: launcher_parts,
  dependencies: [covey_internal_dep, bench_libraries],
  install: true,
)

install_man('covey.1')
