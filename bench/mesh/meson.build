bench_sources += files('all_reduce.c', 'all_to_all.c', 'casts.c')
