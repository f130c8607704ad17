# rdma-core 35 is the first with both dma-buf registration and ibv_is_fork_initialized().
libibverbs = dependency('libibverbs', version: '>=1.14.35')
loaded_libraries += libibverbs.partial_dependency(compile_args: true)
sources += files(
  'backend.c',
  'diagnose.c',
  'events.c',
  'gid.c',
  'lane.c',
  'libibverbs.c',
  'nic.c',
  'pairing.c',
  'queue.c',
  'region.c',
  'topology.c',
  'wire.c',
)
