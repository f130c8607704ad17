sources += files(
  'dial.c',
  'frames.c',
  'heartbeat.c',
  'peer.c',
  'peer_record.c',
  'receive.c',
  'stream.c',
)
