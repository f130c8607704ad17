/*
 * record/messages.txt has a line for each message with every field set, and one more for each
 * member of a oneof: its type, its bytes, and the values that they must decode to.
 */
#include "base/decode.h"
#include "tests/compat/stored.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define MESSAGE(prefix) extern const ProtobufCMessageDescriptor prefix##__descriptor;
#include "messages.def"
#undef MESSAGE

static const ProtobufCMessageDescriptor *const types[] = {
#define MESSAGE(prefix) &prefix##__descriptor,
#include "messages.def"
    NULL,
};

typedef enum {
    VARINT = 0,
    EIGHT_BYTES = 1,
    DELIMITED = 2,
    FOUR_BYTES = 5,
} wire_type;

static const struct {
    const char *name;
    wire_type wire;
    size_t size; /* in the struct */
} kinds[] = {
    [PROTOBUF_C_TYPE_INT32] = {"int32", VARINT, 4},
    [PROTOBUF_C_TYPE_SINT32] = {"sint32", VARINT, 4},
    [PROTOBUF_C_TYPE_SFIXED32] = {"sfixed32", FOUR_BYTES, 4},
    [PROTOBUF_C_TYPE_INT64] = {"int64", VARINT, 8},
    [PROTOBUF_C_TYPE_SINT64] = {"sint64", VARINT, 8},
    [PROTOBUF_C_TYPE_SFIXED64] = {"sfixed64", EIGHT_BYTES, 8},
    [PROTOBUF_C_TYPE_UINT32] = {"uint32", VARINT, 4},
    [PROTOBUF_C_TYPE_FIXED32] = {"fixed32", FOUR_BYTES, 4},
    [PROTOBUF_C_TYPE_UINT64] = {"uint64", VARINT, 8},
    [PROTOBUF_C_TYPE_FIXED64] = {"fixed64", EIGHT_BYTES, 8},
    [PROTOBUF_C_TYPE_FLOAT] = {"float", FOUR_BYTES, 4},
    [PROTOBUF_C_TYPE_DOUBLE] = {"double", EIGHT_BYTES, 8},
    [PROTOBUF_C_TYPE_BOOL] = {"bool", VARINT, sizeof(protobuf_c_boolean)},
    [PROTOBUF_C_TYPE_ENUM] = {"enum", VARINT, sizeof(int)},
    [PROTOBUF_C_TYPE_STRING] = {"string", DELIMITED, sizeof(char *)},
    [PROTOBUF_C_TYPE_BYTES] = {"bytes", DELIMITED, sizeof(ProtobufCBinaryData)},
    [PROTOBUF_C_TYPE_MESSAGE] = {"message", DELIMITED, sizeof(ProtobufCMessage *)},
};

static bool in_oneof(const ProtobufCFieldDescriptor *field)
{
    return field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF;
}

/* ---- Showing what a message holds. Unset fields are left out, so new ones change nothing. ---- */

/* NULL for the default. Numbers are shown as their bits. */
static const char *value_text(const ProtobufCFieldDescriptor *field, const void *value)
{
    if (field->type == PROTOBUF_C_TYPE_STRING) {
        const char *text = *(const char *const *)value;
        return *text ? text : NULL;
    }
    if (field->type == PROTOBUF_C_TYPE_BYTES) {
        const ProtobufCBinaryData *bytes = value;
        return bytes->len ? hex_of(bytes->data, bytes->len) : NULL;
    }
    if (field->type == PROTOBUF_C_TYPE_MESSAGE) {
        const ProtobufCMessage *inner = *(const ProtobufCMessage *const *)value;
        return inner ? inner->descriptor->name : NULL;
    }
    uint64_t bits = 0;
    memcpy(&bits, value, kinds[field->type].size);
    return bits ? test_format("%" PRIu64, bits) : NULL;
}

static const char *message_text(const ProtobufCMessage *message)
{
    const char *text = "", *start = (const char *)message;
    for (unsigned i = 0; i < message->descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[i];
        const void *values = start + field->offset, *quantifier = start + field->quantifier_offset;
        size_t count = in_oneof(field) ? *(const uint32_t *)quantifier == field->id : 1;
        if (field->label == PROTOBUF_C_LABEL_REPEATED) {
            count = *(const size_t *)quantifier;
            values = *(const void *const *)values;
        }
        for (size_t j = 0; j < count; j++) {
            const char *kind = kinds[field->type].name;
            const char *value =
                value_text(field, (const char *)values + j * kinds[field->type].size);
            if (value)
                text = test_format("%s %s%s=%s(%s)", text, in_oneof(field) ? "oneof:" : "",
                                   field->name, kind, value);
        }
    }
    return text;
}

/* The record's line for these bytes, as this build reads and writes them. */
static const char *line_of(const ProtobufCMessageDescriptor *type, stored_bytes bytes)
{
    arena memory = {0};
    ProtobufCMessage *message;
    assert_ok(decode_message(type, bytes.data, bytes.length, &memory, &message));
    uint8_t *packed = arena_alloc(&memory, protobuf_c_message_get_packed_size(message) + 1);
    assert_true(packed);
    const char *hex = hex_of(packed, protobuf_c_message_pack(message, packed));
    const char *line = test_format("%s 0x%s%s", type->name, hex, message_text(message));
    arena_clear(&memory);
    return line;
}

/* ---- Making a message with every field set ---- */

static void varint_put(FILE *out, uint64_t number)
{
    for (; number >= 0x80; number >>= 7)
        fputc((int)(number & 0x7f) | 0x80, out);
    fputc((int)number, out);
}

/* An inner message is empty, since it has a line of its own. */
static void field_put(FILE *out, const ProtobufCFieldDescriptor *field, uint64_t number)
{
    wire_type wire = kinds[field->type].wire;
    varint_put(out, field->id << 3 | wire);
    if (wire == VARINT) {
        varint_put(out, field->type == PROTOBUF_C_TYPE_ENUM ? 1 : number);
    } else if (wire == DELIMITED) {
        const char *text =
            field->type == PROTOBUF_C_TYPE_MESSAGE ? "" : test_format("%" PRIu64, number);
        varint_put(out, strlen(text));
        fputs(text, out);
    } else {
        fwrite(&number, kinds[field->type].size, 1, out);
    }
}

/* With `chosen`, only that field; otherwise all that are in no oneof. */
static void sample_record(FILE *record, const ProtobufCMessageDescriptor *type,
                          const ProtobufCFieldDescriptor *chosen)
{
    stored_bytes bytes;
    FILE *out = open_memstream((char **)&bytes.data, &bytes.length);
    assert_true(out);
    for (unsigned i = 0; i < type->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &type->fields[i];
        if (chosen ? field != chosen : in_oneof(field))
            continue;
        field_put(out, field, 200 + field->id);
        if (field->label == PROTOBUF_C_LABEL_REPEATED)
            field_put(out, field, 300 + field->id);
    }
    assert_true(fclose(out) == 0);
    fprintf(record, "%s\n", line_of(type, bytes));
    free(bytes.data);
}

static void samples_record(const char *path)
{
    FILE *record = fopen(path, "we");
    assert_true(record);
    for (const ProtobufCMessageDescriptor *const *type = types; *type; type++) {
        sample_record(record, *type, NULL);
        for (unsigned i = 0; i < (*type)->n_fields; i++)
            if (in_oneof(&(*type)->fields[i]))
                sample_record(record, *type, &(*type)->fields[i]);
    }
    assert_true(fclose(record) == 0);
}

Test(messages, decode_to_their_stored_values)
{
    const char *path = RECORD "/messages.txt";
    if (is_recording() && access(path, F_OK) != 0)
        samples_record(path);
    char *rest = test_read_file(path, NULL);
    bool kept = true;
    assert_true(*rest);
    for (char *line; (line = strsep(&rest, "\n")) && *line;) {
        const char *name = test_format("%.*s", (int)strcspn(line, " "), line);
        const char *hex = line + strlen(name) + strlen(" 0x");
        const ProtobufCMessageDescriptor *const *type = types;
        while (*type && strcmp((*type)->name, name) != 0)
            type++;
        cr_assert(*type, "the message %s is gone", name);
        const char *now =
            line_of(*type, bytes_of(test_format("%.*s", (int)strcspn(hex, " "), hex)));
        cr_expect_str_eq(now, line, "a message has changed\nfrom %s\nto   %s", line, now);
        kept &= strcmp(now, line) == 0;
    }
    if (kept && is_recording())
        samples_record(path);
}
