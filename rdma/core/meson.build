sources += files('layout.c', 'parcel.c')
