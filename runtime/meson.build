subdir('base')
subdir('actor')
subdir('net')
