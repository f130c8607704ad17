sources += files(
  'data_socket.c',
  'dial.c',
  'frames.c',
  'heartbeat.c',
  'liveness_page.c',
  'peer.c',
  'peer_record.c',
  'peer_table.c',
  'receive.c',
)
