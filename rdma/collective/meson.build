sources += files('collective.c', 'exchange.c', 'queue.c', 'reduce.c', 'request.c')
