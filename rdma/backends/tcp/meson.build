sources += files('backend.c', 'bounce.c', 'frame.c', 'lane.c', 'poller.c', 'runs.c')
