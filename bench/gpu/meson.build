bench_sources += files('model.c', 'pattern.c', 'transfers.c')
