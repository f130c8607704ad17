/* The tutorial's third program: each rank writes its row into a table in the controller. */
#include "tutorial.pb-c.h"

#include <covey/covey.h>
#include <stdio.h>

typedef struct {
    covey_buffer *row;
} Writer;

static covey_status start(covey_ctx *ctx, Writer *self, const Shape *shape)
{
    covey_transport *transport;
    COVEY_TRY(covey_transport_of(ctx, &transport));
    COVEY_TRY(covey_buffer_alloc(transport, shape->columns * sizeof(float), NULL, &self->row));
    float *row = covey_buffer_data(self->row);
    for (size_t column = 0; column < shape->columns; column++)
        row[column] = (float)(covey_rank(ctx) + column);
    return COVEY_OK;
}

static covey_status on_deliver(covey_ctx *ctx, Writer *self, const Deliver *deliver)
{
    covey_handle table;
    COVEY_TRY(covey_handle_from_message(deliver->table, &table));
    covey_view row = covey_buffer_view(self->row);
    covey_future *written = covey_write(row, &table, covey_rank(ctx) * row.bytes, NULL);
    covey_token_forward(covey_keep(ctx), written);
    return COVEY_OK;
}

static void finish(covey_ctx *ctx, Writer *self, covey_status status, const char *cause)
{
    (void)ctx, (void)status, (void)cause;
    covey_future_release(covey_buffer_drop(self->row, 0));
}

COVEY_ACTOR(writer, Writer, COVEY_INIT(Shape, shape, start), COVEY_ON(Deliver, deliver, on_deliver),
            COVEY_CLEANUP(finish));

static covey_status drive(covey_ctx *ctx, int argc, char **argv)
{
    (void)argc, (void)argv;
    Shape shape = SHAPE__INIT;
    shape.columns = 100000;
    covey_procs *procs;
    covey_mesh *writers;
    const covey_mesh_options *options = COVEY_OPTIONS(covey_mesh_options, .init = &shape.base);
    COVEY_TRY(covey_procs_spawn(covey_hosts(ctx), "workers=2", NULL, &procs));
    COVEY_TRY(covey_mesh_spawn(procs, &writer, options, &writers));

    covey_transport *transport;
    covey_buffer *table;
    size_t rows = covey_mesh_size(writers);
    COVEY_TRY(covey_transport_of(ctx, &transport));
    COVEY_TRY(covey_buffer_alloc(transport, rows * shape.columns * sizeof(float), NULL, &table));

    Covey__Handle handle;
    covey_handle_to_message(covey_buffer_handle(table), &handle);
    Deliver deliver = DELIVER__INIT;
    deliver.table = &handle;
    COVEY_TRY(covey_finish(covey_mesh_call(ctx, writers, &deliver.base, COVEY_SECONDS(60))));

    const float *row = covey_buffer_data(table);
    for (size_t rank = 0; rank < rows; rank++, row += shape.columns)
        printf("row %zu: %g to %g\n", rank, row[0], row[shape.columns - 1]);
    return covey_finish(covey_buffer_drop(table, 0));
}

int main(int argc, char **argv)
{
    return covey_main(argc, argv, drive, COVEY_TYPES(&writer));
}
