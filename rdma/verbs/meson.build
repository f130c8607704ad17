# rdma-core 35 is the first with both dma-buf registration and ibv_is_fork_initialized().
libraries += dependency('libibverbs', version: '>=1.14.35')
sources += files(
  'diagnose.c',
  'gid.c',
  'nic.c',
  'pairing.c',
  'region.c',
  'topology.c',
  'wire.c',
)
