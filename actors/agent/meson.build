sources += files('agent.c', 'output.c', 'placement.c', 'proc.c', 'process.c')
