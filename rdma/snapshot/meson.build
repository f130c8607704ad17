sources += files('extents.c', 'fetch.c', 'pool.c', 'slab.c')
