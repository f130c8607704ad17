sources += files(
  'data_socket.c',
  'dial.c',
  'liveness_page.c',
  'peer.c',
  'peer_record.c',
  'peer_table.c',
  'receive.c',
)
