launcher_sources += files('child.c', 'cli.c', 'hostlist.c', 'options.c', 'output.c', 'session.c')
