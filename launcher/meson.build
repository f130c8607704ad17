covey_command = executable(
  'covey',
  'main.c',
  bench_sources,
  dependencies: [covey_internal_dep, bench_libraries],
  install: true,
)
