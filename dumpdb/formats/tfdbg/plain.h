/* Recognises fields and names in the one form in which TensorFlow writes them, on which all parsers agree. */

#include "../wire.h"

/* Returns whether a whole length-delimited field begins at `at`, with a one-byte tag and no padding in its length. */
static inline int read_plain_field(const uint8_t *at, const uint8_t *end, Field *field) {
    if (!read_field(at, end, field) || field->type != DELIMITED || *at >= 0x80 || field->value >= INT32_MAX) return 0;
    return field->body - at == 2 || (field->body - at <= 6 && field->body[-1] != 0);
}

static inline int is_ascii(const Field *field) {
    uint8_t bits = 0;
    for (const uint8_t *at = field->body; at < field->end; at++) bits |= *at;
    return bits < 0x80;
}

static inline int starts_with(const uint8_t *at, const uint8_t *end, const char *text) {
    return (size_t)(end - at) >= strlen(text) && memcmp(at, text, strlen(text)) == 0;
}

/* Returns the position of the last `wanted` byte between `start` and `end`, or NULL. */
static inline const uint8_t *find_last(const uint8_t *start, const uint8_t *end, uint8_t wanted) {
    while (end > start) {
        if (*--end == wanted) return end;
    }
    return NULL;
}

/* Returns the number that the text spells with one to `most` digits, or -1. `most` is at most 18. */
static inline int64_t read_number(const uint8_t *at, const uint8_t *end, int most) {
    int64_t number = 0;
    if (at == end || end - at > most) return -1;
    for (; at < end; at++) {
        if (*at < '0' || *at > '9') return -1;
        number = 10 * number + (*at - '0');
    }
    return number;
}
