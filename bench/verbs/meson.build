bench_sources += files('verbs.c')
