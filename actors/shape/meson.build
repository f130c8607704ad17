sources += files('bootstrap.c', 'members.c', 'view.c')
