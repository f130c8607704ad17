sources += files('backends.c', 'choice.c', 'lane.c', 'link.c')
