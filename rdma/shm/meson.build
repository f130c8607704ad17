sources += files('backend.c', 'copy.c')
