sources += files(
  'barrier.c',
  'connection.c',
  'flow.c',
  'frame.c',
  'greeting.c',
  'link.c',
  'peer.c',
  'remote.c',
)
