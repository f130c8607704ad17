sources += files('backend.c', 'lane.c', 'poller.c', 'runs.c')
