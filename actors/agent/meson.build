sources += files('agent.c', 'forker.c', 'output.c', 'placement.c', 'proc.c', 'process.c')
