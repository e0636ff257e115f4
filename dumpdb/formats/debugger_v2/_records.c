/* Splits a buffer into TFRecords, checks them, and finds the time and the tensor of each trace. See records.py. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../wire.h"

enum { START, LENGTH, IS_SOUND, TIME_BITS, CONTENT_START, CONTENT_LENGTH, TEMPLATE, WIDTH };
enum { HEADER = 12, FOOTER = 4, WALL_TIME = 1, TRACE = 10, TENSOR = 5, CONTENT = 4, MOST_LEADING_FIELDS = 64 };

static uint32_t table[256];

static uint32_t crc_by_table(const uint8_t *at, size_t length) {
    uint32_t crc = ~0u;
    while (length--) crc = table[(crc ^ *at++) & 0xff] ^ (crc >> 8);
    return ~crc;
}

static uint32_t (*crc32c)(const uint8_t *, size_t) = crc_by_table;

#ifdef __x86_64__
__attribute__((target("sse4.2"))) static uint32_t crc_by_instruction(const uint8_t *at, size_t length) {
    uint64_t crc = ~0u, word;
    for (; length >= 8; at += 8, length -= 8) {
        memcpy(&word, at, 8);
        crc = __builtin_ia32_crc32di(crc, word);
    }
    while (length--) crc = __builtin_ia32_crc32qi((uint32_t)crc, *at++);
    return ~(uint32_t)crc;
}
#endif

/* Whether the masked checksum that follows the bytes is theirs. */
static int is_sound(const uint8_t *at, size_t length) {
    uint32_t crc = crc32c(at, length), stored;
    memcpy(&stored, at + length, 4);
    return stored == (crc >> 15 | crc << 17) + 0xA282EAD8u;
}

static uint64_t mix(uint64_t hash, const uint8_t *at, const uint8_t *end) {
    for (uint64_t word; at < end; at += 8) {
        word = 0;
        if (end - at >= 8) memcpy(&word, at, 8);
        else memcpy(&word, at, (size_t)(end - at));
        __uint128_t product = (__uint128_t)(hash ^ word ^ 0x243F6A8885A308D3u) * 0x9E3779B97F4A7C15u;
        hash = (uint64_t)product ^ (uint64_t)(product >> 64);
        if (end - at <= 8) break;
    }
    return hash;
}

/* The twin of find_field in wire.py. */
static int find(const uint8_t *at, const uint8_t *end, uint64_t number, Field *field) {
    for (int seen = 0; seen < MOST_LEADING_FIELDS && read_field(at, end, field); seen++, at = field->end) {
        if (field->number > number) break;
        if (field->number == number && field->type == DELIMITED) return 1;
    }
    return 0;
}

static void describe(const uint8_t *base, const uint8_t *at, const uint8_t *end, int64_t *row) {
    Field field, trace, tensor, content = {.body = end, .end = end};
    row[TIME_BITS] = 0;
    if (at < end && *at == (WALL_TIME << 3 | FIXED64) && read_field(at, end, &field)) {
        row[TIME_BITS] = (int64_t)field.value;
        at = field.end;
    }
    if (find(at, end, TRACE, &trace) && find(trace.body, trace.end, TENSOR, &tensor)
        && find(tensor.body, tensor.end, CONTENT, &field)) {
        content = field;
    }
    row[CONTENT_START] = content.body - base;
    row[CONTENT_LENGTH] = content.end - content.body;
    row[TEMPLATE] = (int64_t)mix(mix((uint64_t)(end - at), at, content.body), content.end, end);
}

/* Fills the rows until they are full, the buffer ends or a header is not sound. Returns how many, and where it stopped. */
static PyObject *scan(PyObject *module, PyObject *arguments) {
    Py_buffer data, rows;
    Py_ssize_t count = 0;
    if (!PyArg_ParseTuple(arguments, "y*w*", &data, &rows)) return NULL;
    const uint8_t *base = data.buf, *at = base, *end = base + data.len;
    Py_BEGIN_ALLOW_THREADS
    while (count < rows.len / (WIDTH * 8) && end - at >= HEADER + FOOTER && is_sound(at, 8)) {
        uint64_t length;
        memcpy(&length, at, 8);
        if (length > (uint64_t)(end - at - HEADER - FOOTER)) break;
        int64_t *row = (int64_t *)rows.buf + WIDTH * count++;
        row[START] = at + HEADER - base, row[LENGTH] = (int64_t)length;
        row[IS_SOUND] = is_sound(at + HEADER, length);
        describe(base, at + HEADER, at + HEADER + length, row);
        at += HEADER + length + FOOTER;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data), PyBuffer_Release(&rows);
    return Py_BuildValue("nn", count, (Py_ssize_t)(at - base));
}

static PyMethodDef methods[] = {{"scan", scan, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_records", NULL, -1, methods};

PyMODINIT_FUNC PyInit__records(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; bit++) table[byte] = (table[byte] >> 1) ^ (table[byte] & 1 ? 0x82F63B78u : 0);
    }
#ifdef __x86_64__
    if (__builtin_cpu_supports("sse4.2")) crc32c = crc_by_instruction;
#endif
    return PyModule_Create(&definition);
}
