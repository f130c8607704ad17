# Compiled into the `covey` command. Each folder adds to these.
bench_sources = files('floors.c', 'main.c', 'process.c', 'run.c')
bench_libraries = []

subdir('actors')
subdir('transport')
subdir('verbs')
subdir('gpu')
subdir('channel')
subdir('weights')
