sources += files(
  'address.c',
  'dialer.c',
  'handshake.c',
)
