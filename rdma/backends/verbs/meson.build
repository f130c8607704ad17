# rdma-core 35 is the first with both dma-buf registration and ibv_is_fork_initialized().
libraries += dependency('libibverbs', version: '>=1.14.35')
sources += files(
  'backend.c',
  'diagnose.c',
  'events.c',
  'gid.c',
  'lane.c',
  'nic.c',
  'pairing.c',
  'queue.c',
  'region.c',
  'topology.c',
  'wire.c',
)
