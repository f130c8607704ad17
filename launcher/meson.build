launcher_sources = []
subdir('support')
subdir('inspect')
subdir('agent')
subdir('launch')
subdir('commands')

# The tests link this too.
launcher_parts = static_library(
  'launcher-parts',
  launcher_sources,
  dependencies: covey_internal_dep.partial_dependency(compile_args: true, includes: true, sources: true),
)

covey_command = executable(
  'covey',
  files('commands/bench_hosts.c', 'main.c'),
  bench_sources,
  link_with: launcher_parts,
  dependencies: [covey_internal_dep, bench_libraries],
  install: true,
  install_dir: install_dirs['bin'],
)

if not get_option('python')
  install_man('covey.1')
endif
