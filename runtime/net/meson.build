sources += files(
  'frame.c',
  'greeting.c',
  'link.c',
  'liveness.c',
  'peer.c',
  'remote.c',
)
