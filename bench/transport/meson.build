bench_sources += files('growth.c', 'writes.c')
