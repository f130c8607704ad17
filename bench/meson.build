bench_sources = []
subdir('actors')
subdir('transport')
subdir('verbs')
subdir('gpu')
subdir('channel')
subdir('weights')
