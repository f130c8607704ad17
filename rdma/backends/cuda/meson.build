sources += files('backend.c', 'mapping.c')
