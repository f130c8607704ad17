bench_sources += files('plan.c', 'reshard.c', 'subscribers.c')
