bench_sources += files('batches.c', 'growth.c', 'writes.c')
