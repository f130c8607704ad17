launcher_sources += files(
  'doctor.c',
  'exec.c',
  'exec_controller.c',
  'exec_flags.c',
  'exec_logs.c',
  'probe.c',
  'ps.c',
  'run.c',
  'settings.c',
  'stop.c',
  'top.c',
)
