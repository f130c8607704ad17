sources += files(
  'checkpoint.c',
  'describe.c',
  'geometry.c',
  'json.c',
  'load.c',
  'reshard.c',
  'save.c',
  'set.c',
  'values.c',
)
