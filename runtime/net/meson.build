sources += files(
  'barrier.c',
  'connection.c',
  'flow.c',
  'frame.c',
  'greeting.c',
  'link.c',
  'liveness.c',
  'peer.c',
  'remote.c',
)
