sources += files('inspect.c', 'packet.c', 'record.c', 'recorder.c')
