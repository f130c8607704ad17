launcher_sources += files('fleet.c', 'launch.c', 'starter.c')
