/* Steps through the fields of a protobuf message, never reading past its end. */

#include <stdint.h>
#include <string.h>

enum { VARINT, FIXED64, DELIMITED, FIXED32 = 5 };

typedef struct {
    const uint8_t *start, *body, *end;
    uint64_t number, value; /* The value of a varint or a fixed64; the length of a delimited field. */
    int type;
} Field;

/* Returns the position after the varint, or NULL if it has no end. */
static inline const uint8_t *read_varint(const uint8_t *at, const uint8_t *end, uint64_t *value) {
    *value = 0;
    for (int shift = 0; at < end && shift < 70; shift += 7) {
        *value |= (uint64_t)(*at & 0x7f) << shift;
        if (*at++ < 0x80) return at;
    }
    return NULL;
}

/* Returns whether a whole field begins at `at`. */
static inline int read_field(const uint8_t *at, const uint8_t *end, Field *field) {
    uint64_t tag, length = 0;
    field->start = at, field->value = 0;
    if (!(at = read_varint(at, end, &tag)) || !(field->number = tag >> 3)) return 0;
    switch (field->type = tag & 7) {
        case VARINT:
        case DELIMITED:
            if (!(at = read_varint(at, end, &field->value))) return 0;
            if (field->type == DELIMITED) length = field->value;
            break;
        case FIXED64: length = 8; break;
        case FIXED32: length = 4; break;
        default: return 0;
    }
    if (length > (uint64_t)(end - at)) return 0;
    if (field->type == FIXED64) memcpy(&field->value, at, 8);
    field->body = at, field->end = at + length;
    return 1;
}
