launcher_sources += files(
  'allocation.c',
  'daemon_client.c',
  'fleet.c',
  'invitation.c',
  'launch.c',
  'script.c',
  'srun.c',
  'starter.c',
)
