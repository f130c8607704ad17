launcher_sources += files(
  'doctor.c',
  'exec.c',
  'probe.c',
  'ps.c',
  'run.c',
  'settings.c',
  'stop.c',
  'top.c',
)
