launcher_sources += files('daemon.c', 'job_agent.c')
