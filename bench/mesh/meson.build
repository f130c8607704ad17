bench_sources += files('all_to_all.c', 'casts.c')
