bench_harness = files('main.c', 'process.c', 'run.c')

# Compiled into the `covey` command. Each folder adds to these.
bench_sources = [bench_harness, files('floor_ring.c', 'floor_tls.c', 'floors.c')]
bench_libraries = []

subdir('actors')
subdir('mesh')
subdir('transport')
subdir('verbs')
subdir('gpu')
subdir('channel')
subdir('weights')
