launcher_sources += files(
  'child.c',
  'cli.c',
  'hostlist.c',
  'keys.c',
  'log_directory.c',
  'options.c',
  'output.c',
  'session.c',
  'slurm.c',
)
