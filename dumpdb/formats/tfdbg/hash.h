/* A 64-bit hash by which the files and nodes that are alike are grouped. It is never stored. */

#include <stdint.h>
#include <string.h>

/* Returns a hash that depends on every bit of both numbers. The constants are arbitrary. */
static inline uint64_t mix(uint64_t one, uint64_t other) {
    __uint128_t product = (__uint128_t)(one ^ 0x9e3779b97f4a7c15u) * (other ^ 0xc2b2ae3d27d4eb4fu);
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* Continues a hash with some bytes. Their number counts too, so that pieces cannot run together. */
static inline uint64_t hash_on(uint64_t hash, const uint8_t *at, const uint8_t *end) {
    uint64_t words[2] = {0, 0}, length = (uint64_t)(end - at);
    if (length < sizeof words) {
        for (int i = 0; i < (int)length; i++) words[i / 8] |= (uint64_t)at[i] << 8 * (i % 8);
    } else {
        for (; (size_t)(end - at) > sizeof words; at += sizeof words) {
            memcpy(words, at, sizeof words);
            hash = mix(words[0], words[1] ^ hash);
        }
        memcpy(words, end - sizeof words, sizeof words);
    }
    return mix(mix(words[0], words[1] ^ hash), length);
}
