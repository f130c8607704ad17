/*
 * How a launcher and an agent agree on their session's key, with only public keys between them.
 *
 * Each makes an X25519 pair that lives as long as its process. The session's key is HKDF-SHA-256 of
 * their shared value, bound to both public keys, so whoever only sees those keys cannot compute it.
 * Whoever can replace one on its way can, unless both sides also mix in a secret that they have.
 */
#pragma once

#include "conn/handshake.h"

#define PUBLIC_KEY_BYTES 32

typedef struct {
    uint8_t bytes[PUBLIC_KEY_BYTES];
} public_key;

typedef struct {
    struct evp_pkey_st *pair;
    public_key public;
} key_pair;

covey_status key_pair_create(key_pair *keys);

/* Accepts one that is all zero. */
void key_pair_clear(key_pair *keys);

/* `own` is the pair of `launcher` or of `agent`. `known` is NULL, or a secret that both mix in. */
covey_status session_key_derive(const key_pair *own, const public_key *launcher,
                                const public_key *agent, const shared_secret *known,
                                shared_secret *key);
