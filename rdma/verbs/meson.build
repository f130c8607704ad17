# rdma-core 35 is the first with both dma-buf registration and ibv_is_fork_initialized().
libraries += dependency('libibverbs', version: '>=1.13')
sources += files('gid.c', 'nic.c', 'topology.c')
