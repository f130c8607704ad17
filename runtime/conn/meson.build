sources += files(
  'address.c',
  'dialer.c',
  'framer.c',
  'handshake.c',
  'liveness.c',
  'packet.c',
  'pending.c',
  'stream.c',
)
