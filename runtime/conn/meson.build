sources += files(
  'address.c',
  'dialer.c',
  'framer.c',
  'handshake.c',
  'packet.c',
  'stream.c',
)
