bench_sources += files('writes.c')
