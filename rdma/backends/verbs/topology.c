#include "rdma/backends/verbs/topology.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MEMORY_SAMPLES 8
#define DISTANCE_OF_HALF_SPEED 48

/* The number at `position` in a file of numbers, or -1. */
static long read_number(const char *path, int position)
{
    char line[4096];
    FILE *file = fopen(path, "re");
    if (!file)
        return -1;
    char *at = fgets(line, sizeof line, file);
    (void)fclose(file);
    long number = -1;
    for (int i = 0; at && i <= position; i++) {
        char *end;
        number = strtol(at, &end, 10);
        if (end == at)
            return -1;
        at = end;
    }
    return number;
}

static bus_location location_of_link(const char *link)
{
    bus_location found = {.node = -1};
    char real[PATH_MAX], file[PATH_MAX];
    if (!realpath(link, real))
        return found;
    (void)snprintf(file, sizeof file, "%s/numa_node", real);
    found.node = (int)read_number(file, 0);
    const char *devices = strstr(real, "/devices/");
    const char *root = devices ? strstr(devices, "/pci") : NULL;
    if (root && strlen(root) < sizeof found.path)
        (void)snprintf(found.path, sizeof found.path, "%s", root + 1);
    return found;
}

bus_location location_of_nic(const char *sysfs, const char *name)
{
    char link[PATH_MAX];
    (void)snprintf(link, sizeof link, "%s/class/infiniband/%s/device", sysfs, name);
    return location_of_link(link);
}

bus_location location_of_pci(const char *sysfs, const char *address)
{
    char link[PATH_MAX];
    (void)snprintf(link, sizeof link, "%s/bus/pci/devices/%s", sysfs, address);
    return location_of_link(link);
}

bus_location location_of_memory(const void *data, uint64_t bytes)
{
    const void *pages[MEMORY_SAMPLES];
    int nodes[MEMORY_SAMPLES];
    for (size_t i = 0; i < MEMORY_SAMPLES; i++)
        pages[i] = (const char *)data + bytes / MEMORY_SAMPLES * i;
    /* With no target nodes this moves nothing, and only reports. */
    if (syscall(SYS_move_pages, 0, (long)MEMORY_SAMPLES, pages, NULL, nodes, 0) != 0)
        return (bus_location){.node = -1};
    bus_location found = {.node = -1};
    for (size_t i = 0; i < MEMORY_SAMPLES; i++) {
        if (nodes[i] >= 0 && found.node >= 0 && nodes[i] != found.node)
            return (bus_location){.node = -1};
        if (nodes[i] >= 0)
            found.node = nodes[i];
    }
    return found;
}

static unsigned count_steps(const char *path)
{
    unsigned steps = 1;
    for (; *path; path++)
        steps += *path == '/';
    return steps;
}

/* How many directories, from the root, hold both. */
static unsigned shared_steps(const char *a, const char *b)
{
    unsigned steps = 0;
    for (; *a && *a == *b; a++, b++)
        steps += *a == '/';
    return steps;
}

unsigned location_distance(const char *sysfs, const bus_location *a, const bus_location *b)
{
    /* The first step is the host bridge and the second its root port; switches come after. */
    unsigned shared = shared_steps(a->path, b->path);
    if (shared >= 2)
        return count_steps(a->path) + count_steps(b->path) - 2 * shared;
    /* Virtual machines put the devices of every node on one bus, so compare nodes first. */
    if (a->node < 0 || b->node < 0 || a->node == b->node)
        return shared ? DISTANCE_HOST_BRIDGE : DISTANCE_NODE;
    char file[PATH_MAX];
    (void)snprintf(file, sizeof file, "%s/devices/system/node/node%d/distance", sysfs, a->node);
    long between = read_number(file, b->node);
    return DISTANCE_SOCKETS + (between > 0 && between < 256 ? (unsigned)between : 0);
}

uint32_t port_megabits(unsigned speed, unsigned width)
{
    /* Each code is one bit: SDR, DDR, QDR, FDR10, FDR, EDR, HDR, NDR; and the count of lanes. */
    static const uint32_t speeds[] = {2500, 5000, 10000, 10000, 14000, 25000, 50000, 100000};
    static const uint32_t widths[] = {1, 4, 8, 12, 2};
    if (!speed || speed > 128 || !width || width > 16)
        return 0;
    return speeds[__builtin_ctz(speed)] * widths[__builtin_ctz(width)];
}

unsigned speed_handicap(uint32_t megabits, uint32_t fastest)
{
    unsigned handicap = 0;
    for (uint64_t speed = megabits; speed && 2 * speed <= fastest; speed *= 2)
        handicap += DISTANCE_OF_HALF_SPEED;
    return handicap;
}

const char *distance_text(unsigned distance)
{
    return distance < DISTANCE_HOST_BRIDGE ? "behind one PCI switch"
           : distance < DISTANCE_NODE      ? "on one PCI host bridge"
           : distance < DISTANCE_SOCKETS   ? "through the CPU"
                                           : "on another NUMA node";
}
