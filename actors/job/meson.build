sources += files('hosts.c', 'job.c', 'main.c', 'resources.c', 'service.c', 'writes.c')
