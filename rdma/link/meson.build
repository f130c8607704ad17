sources += files('backends.c', 'lane.c', 'link.c')
