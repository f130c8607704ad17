#include "rdma/backends/verbs/gid.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

#define IPV4_AT 12

static bool is_ipv4(const union ibv_gid *gid)
{
    static const uint8_t mapped[IPV4_AT] = {[10] = 0xff, [11] = 0xff};
    return memcmp(gid->raw, mapped, sizeof mapped) == 0;
}

static gid_kind kind_of(const struct ibv_gid_entry *entry)
{
    const uint8_t *raw = entry->gid.raw;
    bool link_local = raw[0] == 0xfe && (raw[1] & 0xc0) == 0x80;
    /* An empty slot is all zero, or on InfiniBand the subnet prefix with no GUID after it. */
    if (!entry->gid.global.interface_id &&
        (!entry->gid.global.subnet_prefix || link_local || entry->gid_type == IBV_GID_TYPE_IB))
        return GID_UNUSED;
    if (entry->gid_type == IBV_GID_TYPE_IB)
        return GID_INFINIBAND;
    if (entry->gid_type != IBV_GID_TYPE_ROCE_V2)
        return GID_ROCE_V1;
    if (is_ipv4(&entry->gid))
        return raw[IPV4_AT] == 169 && raw[IPV4_AT + 1] == 254 ? GID_IPV4_LINK_LOCAL : GID_IPV4;
    return link_local ? GID_IPV6_LINK_LOCAL : GID_IPV6;
}

static bool is_address_of(const union ibv_gid *gid, const struct sockaddr *address)
{
    if (address && address->sa_family == AF_INET && is_ipv4(gid))
        return memcmp(&((const struct sockaddr_in *)address)->sin_addr, gid->raw + IPV4_AT,
                      sizeof(struct in_addr)) == 0;
    return address && address->sa_family == AF_INET6 &&
           memcmp(&((const struct sockaddr_in6 *)address)->sin6_addr, gid, sizeof *gid) == 0;
}

size_t gid_keep_own(struct ibv_gid_entry *table, size_t count, const struct ifaddrs *own)
{
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        bool keeps = table[i].gid_type == IBV_GID_TYPE_IB;
        for (const struct ifaddrs *each = own; each && !keeps; each = each->ifa_next)
            keeps = is_address_of(&table[i].gid, each->ifa_addr);
        if (keeps)
            table[kept++] = table[i];
    }
    return kept ? kept : count;
}

gid_list gid_shortlist(const struct ibv_gid_entry *table, size_t count, int forced)
{
    size_t present[GID_UNUSED + 1] = {0};
    for (size_t i = 0; i < count; i++) {
        if (forced < 0 || table[i].gid_index == (uint32_t)forced)
            present[kind_of(&table[i])]++;
    }
    size_t kinds_left = 0;
    for (gid_kind kind = 0; kind < GID_UNUSED; kind++)
        kinds_left += present[kind] > 0;

    gid_list list = {0};
    for (gid_kind kind = 0; kind < GID_UNUSED; kind++) {
        kinds_left -= present[kind] > 0;
        for (size_t i = 0; i < count && list.count + kinds_left < GID_LIST_MAX; i++) {
            if (kind_of(&table[i]) == kind &&
                (forced < 0 || table[i].gid_index == (uint32_t)forced))
                list.entries[list.count++] = (gid_address){table[i].gid, table[i].gid_index, kind};
        }
    }
    return list;
}

static unsigned shared_bits(const union ibv_gid *a, const union ibv_gid *b)
{
    for (unsigned i = 0; i < sizeof a->raw; i++) {
        if (a->raw[i] != b->raw[i])
            return i * 8 + (unsigned)__builtin_clz((unsigned)(a->raw[i] ^ b->raw[i]) << 24);
    }
    return 128;
}

bool gid_choose(const gid_list *ours, const gid_list *theirs, gid_match *match)
{
    gid_kind best_kind = GID_UNUSED;
    unsigned best_bits = 0;
    for (size_t i = 0; i < ours->count; i++) {
        for (size_t j = 0; j < theirs->count; j++) {
            const gid_address *a = &ours->entries[i], *b = &theirs->entries[j];
            unsigned bits = shared_bits(&a->gid, &b->gid);
            if (a->kind != b->kind || is_ipv4(&a->gid) != is_ipv4(&b->gid))
                continue;
            if (a->kind > best_kind || (a->kind == best_kind && bits <= best_bits))
                continue;
            best_kind = a->kind;
            best_bits = bits;
            *match = (gid_match){i, j, bits >= (is_ipv4(&a->gid) ? 120U : 64U)};
        }
    }
    return best_kind != GID_UNUSED;
}

bool gid_is_routable(gid_kind kind)
{
    return kind == GID_INFINIBAND || kind == GID_IPV4 || kind == GID_IPV6;
}

char *gid_text(const gid_address *address, char text[GID_TEXT_BYTES])
{
    char number[INET6_ADDRSTRLEN] = "";
    if (is_ipv4(&address->gid))
        (void)inet_ntop(AF_INET, address->gid.raw + IPV4_AT, number, sizeof number);
    else
        (void)inet_ntop(AF_INET6, address->gid.raw, number, sizeof number);
    const char *protocol = address->kind == GID_INFINIBAND ? "InfiniBand"
                           : address->kind == GID_ROCE_V1  ? "RoCE v1"
                                                           : "RoCE v2";
    (void)snprintf(text, GID_TEXT_BYTES, "%s (%s)", number, protocol);
    return text;
}
