sources += files('backend.c', 'frame.c', 'lane.c', 'poller.c', 'runs.c')
