sources += files(
  'catcher.c',
  'crash.c',
  'hosts.c',
  'job.c',
  'main.c',
  'service.c',
  'signals.c',
  'transport.c',
)
