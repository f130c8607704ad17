#include "conn/encryption.h"

#include "base/settings.h"
#include "base/status.h"
#include "conn/address.h"

#include <stdatomic.h>
#include <strings.h>

#define UNREAD (-1)

static const char *const setting_words[] = {
    [ENCRYPTION_AUTO] = "auto", [ENCRYPTION_OFF] = "off", [ENCRYPTION_REQUIRED] = "required"};

static _Atomic int setting = UNREAD;

void encryption_setting_refresh(void)
{
    const char *text = setting_text(SETTING_ENCRYPTION);
    encryption_policy policy = ENCRYPTION_REQUIRED;
    while (policy != ENCRYPTION_AUTO && strcasecmp(text, setting_words[policy]) != 0)
        policy--;
    atomic_store(&setting, (int)policy);
}

encryption_policy encryption_setting(void)
{
    if (atomic_load(&setting) == UNREAD)
        encryption_setting_refresh();
    return (encryption_policy)atomic_load(&setting);
}

conn_reach reach_of(const struct sockaddr_storage *other_end)
{
    if (other_end->ss_family == AF_UNIX)
        return REACH_UNIX;
    net_address address = address_from_socket((const struct sockaddr *)other_end);
    return address_is_loopback(&address) ? REACH_LOOPBACK : REACH_NETWORK;
}

bool encryption_is_wanted(encryption_policy policy, conn_reach reach)
{
    return (policy == ENCRYPTION_AUTO && reach == REACH_NETWORK) ||
           (policy == ENCRYPTION_REQUIRED && reach != REACH_UNIX);
}

covey_status encryption_agree(encryption_terms ours, encryption_terms theirs, bool *encrypts)
{
    if (theirs.policy > ENCRYPTION_INSISTED || theirs.reach > REACH_NETWORK)
        return fail(COVEY_DENIED, "the other side's preamble is damaged");
    /* Behind a forwarded port, only one end sees that the connection leaves the host. */
    conn_reach reach = ours.reach > theirs.reach ? ours.reach : theirs.reach;
    bool insisted = ours.policy == ENCRYPTION_INSISTED || theirs.policy == ENCRYPTION_INSISTED;
    bool wanted =
        encryption_is_wanted(ours.policy, reach) || encryption_is_wanted(theirs.policy, reach);
    bool refused = ours.policy == ENCRYPTION_OFF || theirs.policy == ENCRYPTION_OFF;
    if (wanted && refused)
        return fail(COVEY_INCOMPATIBLE,
                    "the other side has COVEY_ENCRYPTION=%s, and this has COVEY_ENCRYPTION=%s: "
                    "give both the same",
                    setting_words[theirs.policy], setting_words[ours.policy]);
    *encrypts = insisted || wanted;
    return COVEY_OK;
}
