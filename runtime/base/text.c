#include "base/text.h"

#include <ctype.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

/* The length of the printable character at `text`, or 0. */
static size_t printable_length(const unsigned char *text, size_t available)
{
    if (text[0] < 0x80)
        return (text[0] >= ' ' && text[0] != 0x7f) || text[0] == '\n' || text[0] == '\t';
    size_t length = (size_t)__builtin_clz(~((uint32_t)text[0] << 24));
    if (length < 2 || length > 4 || length > available)
        return 0;
    uint32_t point = text[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        point = point << 6 | (text[i] & 0x3fU);
    }
    static const uint32_t least[] = {0, 0, 0xa0, 0x800, 0x10000}; /* C1 controls end at 0x9f */
    int surrogate = point >= 0xd800 && point <= 0xdfff;
    return point >= least[length] && point <= 0x10ffff && !surrogate ? length : 0;
}

char *text_printable(const char *text, size_t length, char *out, size_t capacity)
{
    size_t used = 0;
    for (size_t at = 0; at < length;) {
        size_t width = printable_length((const unsigned char *)text + at, length - at);
        if (used + (width ? width : 4) >= capacity)
            break;
        if (width) {
            memcpy(out + used, text + at, width);
            used += width;
            at += width;
        } else {
            used += (size_t)snprintf(out + used, 5, "\\x%02x", (unsigned char)text[at++]);
        }
    }
    out[used] = '\0';
    return out;
}

size_t text_distance(const char *typed, size_t length, const char *known)
{
    size_t row[256];
    size_t width = strnlen(known, sizeof row / sizeof *row - 1);
    for (size_t j = 0; j <= width; j++)
        row[j] = j;
    for (size_t i = 0; i < length; i++) {
        size_t diagonal = row[0]++;
        for (size_t j = 0; j < width; j++) {
            size_t replace =
                diagonal + (toupper((unsigned char)typed[i]) != toupper((unsigned char)known[j]));
            size_t insert = (row[j] < row[j + 1] ? row[j] : row[j + 1]) + 1;
            diagonal = row[j + 1];
            row[j + 1] = replace < insert ? replace : insert;
        }
    }
    return row[width];
}
