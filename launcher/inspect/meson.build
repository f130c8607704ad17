launcher_sources += files('export.c', 'survey.c', 'timeline.c', 'tree.c')
