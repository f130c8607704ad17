bench_sources += files('delta.c', 'model.c', 'pattern.c', 'transfers.c')
