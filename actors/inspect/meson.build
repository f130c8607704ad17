sources += files('inspect.c', 'record.c', 'recorder.c')
