launcher_sources += files('fleet.c', 'fleet_starters.c', 'launch.c', 'starter.c')
