sources += files('group.c')
