subdir('base')
subdir('actor')
