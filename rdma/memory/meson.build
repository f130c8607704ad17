sources += files('buffer.c', 'dlpack.c', 'export.c', 'grant.c', 'import.c')
