bench_sources += files('pattern.c', 'transfers.c')
