subdir('base')
subdir('conn')
subdir('actor')
subdir('net')
