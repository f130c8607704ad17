sources += files('agent.c', 'forker.c', 'output.c', 'placement.c', 'process.c')
