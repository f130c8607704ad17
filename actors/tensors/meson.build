sources += files(
  'buffer.c',
  'end.c',
  'fetch.c',
  'groups.c',
  'hub.c',
  'publisher.c',
  'subscriber.c',
)
