sources += files('bootstrap.c', 'members.c', 'spares.c', 'view.c')
