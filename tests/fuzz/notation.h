/*
 * Inputs for binary formats are text, so that people can read them and a mutation keeps the lengths
 * right. Each line is a step: a character that the target gives meaning to, and then bytes.
 *
 *   7  -1  0x10  $2   eight bytes, little-endian; $N is a number that the target supplies
 *   b7  h7  w7  v7    one, two or four bytes, or a varint
 *   z7                so many zeros
 *   "text"  !text     those characters, up to the quote or the end of the line
 *   3=7  3#7  3%7     protobuf's field 3, as a varint, a fixed64 or a fixed32
 *   3{...}  3"text"   the same, with a length
 *   (...)             after its length in four bytes
 *   <head|meta|data>  a frame of an actor link; `head` is what follows the header's two lengths
 *
 * Anything else is skipped, so every text means something.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SCRIPT_VARIABLES 10

typedef struct {
    const char *at, *end;
    uint64_t variables[SCRIPT_VARIABLES];

    /* The present step. Its bytes are an allocation of their own, so that an overrun is seen. */
    char command;
    uint8_t *bytes;
    size_t length;
} script;

script script_open(const char *input, size_t size);

/* Moves to the next step. The caller goes on until it gives false, which frees the last. */
bool script_next(script *steps);

/* The step's bytes as numbers of eight; 0 past their end. */
uint64_t script_number(const script *steps, size_t index);
