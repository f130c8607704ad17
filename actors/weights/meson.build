sources += files(
  'compare.c',
  'endpoint.c',
  'endpoint_memory.c',
  'fetch.c',
  'groups.c',
  'hub.c',
  'publisher.c',
  'subscriber.c',
)
