sources += files(
  'mesh.c',
  'mesh_call.c',
  'mesh_wire.c',
  'rank.c',
  'spawn.c',
  'supervisor.c',
)
