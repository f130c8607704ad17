sources += files(
  'connection.c',
  'frame.c',
  'greeting.c',
  'link.c',
  'liveness.c',
  'peer.c',
  'remote.c',
)
