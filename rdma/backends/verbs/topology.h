/* How far a NIC is from a GPU or from host memory, read from a sysfs tree. */
#pragma once

#include <covey/status.h>

#define LOCATION_PATH_BYTES 256

/* Where something sits in the machine. */
typedef struct {
    char path[LOCATION_PATH_BYTES]; /* "pci0000:00/0000:00:01.0/..."; empty if it is not on PCI */
    int node;                       /* NUMA node, or -1 */
} bus_location;

/* Distances. Below the first, the two share a PCI switch and the number counts the hops. */
enum {
    DISTANCE_HOST_BRIDGE = 32,
    DISTANCE_NODE = 64,     /* on one NUMA node, or nothing is known */
    DISTANCE_SOCKETS = 128, /* plus the firmware's distance between the nodes */
};

/* `sysfs` is "/sys" but in tests. What cannot be read gives a location that is near nothing. */
bus_location location_of_nic(const char *sysfs, const char *name);
bus_location location_of_pci(const char *sysfs, const char *address);

/* The node of host memory, or none if it is spread over several. */
bus_location location_of_memory(const void *data, uint64_t bytes);

unsigned location_distance(const char *sysfs, const bus_location *a, const bus_location *b);

/* From the codes in a port's attributes; 0 for codes that are not known. */
uint32_t port_megabits(unsigned speed, unsigned width);

/*
 * What a port adds to its distances for being slower than the host's fastest. One of half the speed
 * behind a GPU's switch still beats a fast one through the CPU. One of a quarter does not, and one
 * of a sixteenth loses even to the other socket's.
 */
unsigned speed_handicap(uint32_t megabits, uint32_t fastest);

/* Such as "behind one PCI switch". Static text. */
const char *distance_text(unsigned distance);
