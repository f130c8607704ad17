sources += files(
  'checkpoint.c',
  'describe.c',
  'geometry.c',
  'json.c',
  'load.c',
  'replace.c',
  'reshard.c',
  'resolve.c',
  'save.c',
  'set.c',
  'shard.c',
  'values.c',
)
