bench_sources += files('casts.c')
