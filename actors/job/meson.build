sources += files('hosts.c', 'job.c', 'main.c', 'service.c', 'transport.c')
