#pragma once

#include <covey/backend.h>

/* Frees a parcel that was filled with covey_parcel_add(), and closes its descriptors. */
void parcel_clear(covey_parcel *parcel);
