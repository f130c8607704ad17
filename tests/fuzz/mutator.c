/*
 * Most of libFuzzer's own mutations only break the notation. These keep it whole: they change a
 * number, or drop or repeat a step, so that most runs get past the first check.
 */
#include <ctype.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

size_t LLVMFuzzerMutate(uint8_t *input, size_t size, size_t most) __attribute__((weak));
size_t LLVMFuzzerCustomMutator(uint8_t *input, size_t size, size_t most, unsigned seed);

typedef struct {
    uint8_t *bytes;
    size_t size, most;
    unsigned short random[3];
} draft;

static size_t below(draft *text, size_t bound)
{
    return (size_t)nrand48(text->random) % bound;
}

static void replace(draft *text, size_t start, size_t end, const void *bytes, size_t length)
{
    uint8_t *copy = malloc(length + 1);
    if (copy && text->size - (end - start) + length <= text->most) {
        memcpy(copy, bytes, length);
        memmove(text->bytes + start + length, text->bytes + end, text->size - end);
        memcpy(text->bytes + start, copy, length);
        text->size += length - (end - start);
    }
    free(copy);
}

static void number_change(draft *text)
{
    static const char *const numbers[] = {"0",
                                          "1",
                                          "2",
                                          "3",
                                          "4",
                                          "5",
                                          "6",
                                          "7",
                                          "8",
                                          "9",
                                          "10",
                                          "11",
                                          "12",
                                          "13",
                                          "14",
                                          "16",
                                          "17",
                                          "64",
                                          "255",
                                          "4095",
                                          "4096",
                                          "65536",
                                          "1048575",
                                          "1048576",
                                          "2147483647",
                                          "2147483648",
                                          "4294967295",
                                          "4294967296",
                                          "-1",
                                          "-8",
                                          "$0",
                                          "$1",
                                          "$2",
                                          "$3",
                                          "$4",
                                          "4611686018427387904",
                                          "9223372036854775807",
                                          "9223372036854775808"};
    size_t start = below(text, text->size);
    while (start < text->size && !isdigit(text->bytes[start]))
        start++;
    size_t end = start;
    while (end < text->size && isdigit(text->bytes[end]))
        end++;
    while (start && (isdigit(text->bytes[start - 1]) || text->bytes[start - 1] == '$'))
        start--;
    size_t choices = below(text, 2) ? 10 : sizeof numbers / sizeof *numbers;
    const char *number = numbers[below(text, choices)];
    replace(text, start, end, number, strlen(number));
}

static size_t line_start(draft *text)
{
    size_t at = below(text, text->size + 1);
    while (at && text->bytes[at - 1] != '\n')
        at--;
    return at;
}

static void line_change(draft *text)
{
    size_t start = line_start(text), end = start, place = line_start(text);
    while (end < text->size && text->bytes[end++] != '\n')
        continue;
    if (below(text, 3))
        replace(text, place, place, text->bytes + start, end - start);
    else
        replace(text, start, end, "", 0);
}

size_t LLVMFuzzerCustomMutator(uint8_t *input, size_t size, size_t most, unsigned seed)
{
    draft text = {input, size, most, {1, (unsigned short)seed, (unsigned short)(seed >> 16)}};
    size_t choice = below(&text, 10);
    if (!size || choice < 3)
        return LLVMFuzzerMutate(input, size, most);
    if (choice < 8)
        number_change(&text);
    else
        line_change(&text);
    return text.size ? text.size : LLVMFuzzerMutate(input, size, most);
}
