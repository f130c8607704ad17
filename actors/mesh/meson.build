sources += files(
  'meeting.c', 'mesh.c',
  'mesh_call.c',
  'mesh_wire.c',
  'move.c',
  'rank.c',
  'spawn.c',
  'supervisor.c',
)
