sources += files(
  'buffer.c',
  'compare.c',
  'end.c',
  'end_memory.c',
  'fetch.c',
  'groups.c',
  'hub.c',
  'publisher.c',
  'subscriber.c',
)
