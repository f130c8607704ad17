sources += files(
  'answers.c',
  'barrier.c',
  'connection.c',
  'flow.c',
  'frame.c',
  'greeting.c',
  'link.c',
  'locator.c',
  'peer.c',
  'peer_release.c',
  'remote.c',
)
