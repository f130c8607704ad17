sources += files('agent.c', 'output.c', 'placement.c', 'process.c')
