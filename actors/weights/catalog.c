/* The names, dtypes and whole shapes of a model's tensors, which the hub gets from its publishers.
 */
#include "actors/weights/endpoint.h"
#include "actors/weights/hub.h"
#include "base/settings.h"

#include <stdlib.h>

typedef struct model_catalog {
    ARRAY(covey_token *) askers;
    covey_future *descriptions; /* from one publisher of each `names_hash`; or NULL */

    /* Once those have come. The blocks point into them. */
    bool ready;
    Covey__Block *blocks;
    Covey__Tensors merged;
} model_catalog;

static void forget_descriptions(model_catalog *catalog)
{
    covey_future_cancel(catalog->descriptions);
    covey_future_release(catalog->descriptions);
    free(catalog->blocks);
    free(catalog->merged.blocks);
    *catalog = (model_catalog){.askers = catalog->askers};
}

static const Covey__Tensors *description_of(covey_future *descriptions, size_t index)
{
    const Wire__CopyDescription *answer = COVEY_REPLY(
        join_member(descriptions, index), 0, Wire__CopyDescription, wire__copy_description);
    return answer ? answer->tensors : NULL;
}

static void add_block(model_catalog *catalog, const Covey__Block *shard)
{
    Covey__Block *block = &catalog->blocks[catalog->merged.n_blocks];
    covey__block__init(block);
    block->name = shard->name;
    block->dtype = shard->dtype;
    block->shape = shard->n_whole ? shard->whole : shard->shape;
    block->n_shape = shard->n_whole ? shard->n_whole : shard->n_shape;
    catalog->merged.blocks[catalog->merged.n_blocks++] = block;
}

static covey_status merge(model_catalog *catalog)
{
    size_t sets = covey_future_count(catalog->descriptions), most = 1;
    COVEY_TRY(covey_wait_for(catalog->descriptions, 0));
    for (size_t i = 0; i < sets; i++) {
        if (!description_of(catalog->descriptions, i))
            return fail(COVEY_CORRUPT, "a publisher did not describe itself");
        most += description_of(catalog->descriptions, i)->n_blocks;
    }
    covey__tensors__init(&catalog->merged);
    if (!(catalog->blocks = calloc(most, sizeof *catalog->blocks)) ||
        !(catalog->merged.blocks = calloc(most, sizeof(void *))))
        return fail_no_memory();
    id_map listed = {0};
    covey_status status = COVEY_OK;
    for (size_t i = 0; i < sets; i++) {
        const Covey__Tensors *set = description_of(catalog->descriptions, i);
        for (size_t number = 0; number < set->n_blocks && status == COVEY_OK; number++) {
            uint64_t key = name_hash(set->blocks[number]->name);
            if (map_get(&listed, key))
                continue;
            status = map_put(&listed, key, catalog);
            add_block(catalog, set->blocks[number]);
        }
    }
    map_clear(&listed);
    return status;
}

static void answer_askers(model_catalog *catalog, covey_status status)
{
    kept_error error = {0};
    kept_catch(&error, status);
    for (size_t i = 0; i < catalog->askers.count; i++) {
        if (status == COVEY_OK)
            (void)covey_token_reply(catalog->askers.items[i], &catalog->merged.base);
        else
            covey_token_fail(catalog->askers.items[i], kept_raise(&error));
    }
    catalog->askers.count = 0;
    kept_clear(&error);
}

static covey_status on_described(covey_ctx *ctx, void *state, covey_future *descriptions, void *arg)
{
    (void)ctx, (void)state;
    model_catalog *catalog = arg;
    if (descriptions != catalog->descriptions)
        return COVEY_OK;
    covey_status status = merge(catalog);
    catalog->ready = status == COVEY_OK;
    answer_askers(catalog, status);
    if (!catalog->ready)
        forget_descriptions(catalog);
    return COVEY_OK;
}

static covey_future *describe_publishers(const hub_model *model)
{
    ARRAY(covey_future *) calls = {0};
    id_map asked = {0};
    covey_status status = COVEY_OK;
    Wire__DescribeCopy describe = WIRE__DESCRIBE_COPY__INIT;
    FOR_EACH_RANK (member, &model->publishers) {
        if (status != COVEY_OK || map_get(&asked, member->offer.names_hash))
            continue;
        if ((status = map_put(&asked, member->offer.names_hash, member)) == COVEY_OK &&
            (status = ARRAY_ADD(&calls, NULL)) == COVEY_OK)
            calls.items[calls.count - 1] = covey_call(model->hub->ctx, member->ref, &describe.base,
                                                      setting_number(SETTING_WEIGHTS_TIMEOUT));
    }
    covey_future *all =
        status == COVEY_OK ? covey_future_join(calls.items, calls.count) : future_ended(status);
    for (size_t i = 0; i < calls.count; i++)
        covey_future_release(calls.items[i]);
    free(calls.items);
    map_clear(&asked);
    return all;
}

static void catalog_advance(hub_model *model)
{
    model_catalog *catalog = model->catalog;
    if (catalog->ready) {
        answer_askers(catalog, COVEY_OK);
    } else if (catalog->askers.count && !catalog->descriptions && model->facts.signature) {
        catalog->descriptions = describe_publishers(model);
        covey_status status =
            covey_then(model->hub->ctx, covey_future_retain(catalog->descriptions), on_described,
                       catalog, NULL);
        if (status != COVEY_OK) {
            answer_askers(catalog, status);
            forget_descriptions(catalog);
        }
    }
}

covey_status catalog_ask(hub_model *model)
{
    if (!model->catalog && !(model->catalog = calloc(1, sizeof *model->catalog)))
        return fail_no_memory();
    model_catalog *catalog = model->catalog;
    /* A program may ask again and again, with a short timeout, until there are publishers. */
    if (catalog->askers.count &&
        covey_token_cancelled(catalog->askers.items[catalog->askers.count - 1]))
        covey_token_drop(catalog->askers.items[--catalog->askers.count]);
    COVEY_TRY(ARRAY_ADD(&catalog->askers, NULL));
    catalog->askers.items[catalog->askers.count - 1] = covey_keep(model->hub->ctx);
    catalog_advance(model);
    return COVEY_OK;
}

void catalog_refresh(hub_model *model)
{
    if (!model->catalog)
        return;
    forget_descriptions(model->catalog);
    catalog_advance(model);
}

void catalog_free(hub_model *model)
{
    if (!model->catalog)
        return;
    answer_askers(model->catalog, fail(COVEY_STOPPED, "the hub of the weights has stopped"));
    forget_descriptions(model->catalog);
    free(model->catalog->askers.items);
    free(model->catalog);
}

covey_future *covey_weights_catalog(covey_ctx *ctx, covey_ref hub, const char *model,
                                    covey_duration timeout)
{
    char name[NAME_MOST_BYTES + 1];
    Wire__GetCatalog request = WIRE__GET_CATALOG__INIT;
    covey_status status = name_copy(model, "model", request.model = name);
    if (status != COVEY_OK)
        return future_ended(status);
    return covey_call(ctx, hub, &request.base,
                      timeout ? timeout : setting_number(SETTING_WEIGHTS_TIMEOUT));
}
