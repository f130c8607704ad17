sources += files('buffer.c')
