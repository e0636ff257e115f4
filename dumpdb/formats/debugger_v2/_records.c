/* Splits a buffer into TFRecords, checks them, and finds what differs among records of one kind. See decode/.
 * The two headers beside it have the module's other functions. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>

#include "../wire.h"
#include "row_encoding.h"

enum { START, LENGTH, IS_VALID, TIME_BITS, CONTENT_START, CONTENT_LENGTH, TEMPLATE, WIDTH };
enum { HEADER = 12, FOOTER = 4, MOST_LEADING_FIELDS = 64, AHEAD = 16 };
enum { WALL_TIME = 1, SOURCE_FILE = 4, EXECUTION = 9, TRACE = 10 }; /* Fields of an event, */
enum { PATH = 1, HOST = 2, LINES = 3 };                             /* of a source file, */
enum { INPUTS = 4, OUTPUTS = 5, TENSORS = 7, TENSOR = 5 };          /* of an execution or a trace, */
enum { DTYPE = 1, CONTENT = 4, STRING = 7 };                        /* and of a tensor, with one dtype. */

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

/* Returns whether the four bytes after the data are its masked CRC-32C. */
static int is_valid(const uint8_t *at, size_t length) {
    uint32_t crc = crc32c(at, length), stored;
    memcpy(&stored, at + length, 4);
    return stored == (crc >> 15 | crc << 17) + 0xA282EAD8u;
}

static inline uint64_t fold(uint64_t word, uint64_t factor) {
    __uint128_t product = (__uint128_t)(word ^ 0x243F6A8885A308D3u) * factor;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

/* Mixes 16 bytes into a hash. Only one of the two multiplications has to wait for the previous step. */
static inline uint64_t mix_step(uint64_t hash, const uint8_t *at) {
    uint64_t words[2];
    memcpy(words, at, 16);
    return fold(hash ^ words[0], 0x9E3779B97F4A7C15u) + fold(words[1], 0xC2B2AE3D27D4EB4Fu);
}

/* Returns the hash with the bytes from `at` to `end` mixed in. */
static uint64_t mix(uint64_t hash, const uint8_t *at, const uint8_t *end) {
    uint8_t padded[16] = {0};
    const uint8_t *last = end - at < 16 ? memcpy(padded, at, (size_t)(end - at)) : end - 16;
    hash += fold((uint64_t)(end - at), 0xD6E8FEB86659FD93u);
    for (; end - at > 16; at += 16) hash = mix_step(hash, at);
    return mix_step(hash, last);
}

/* Finds a length-delimited field by its number, as find_field in wire.py does. */
static int find(const uint8_t *at, const uint8_t *end, uint64_t number, Field *field) {
    for (int seen = 0; seen < MOST_LEADING_FIELDS && read_field(at, end, field); seen++, at = field->end) {
        if (field->number > number) break;
        if (field->number == number && field->type == DELIMITED) return 1;
    }
    return 0;
}

/* Finds a tensor's content. Strings must be parsed one by one, so they stay part of the template. */
static int find_content(const Field *tensor, Field *content) {
    int is_string = tensor->end - tensor->body >= 2 && tensor->body[0] == DTYPE << 3 && tensor->body[1] == STRING;
    return !is_string && find(tensor->body, tensor->end, CONTENT, content);
}

/* Fills in a record's wall time, the span of its tensor content, and the hash of its template. */
static void describe(const uint8_t *base, const uint8_t *at, const uint8_t *end, int64_t *row) {
    Field field, trace, tensor, content = {.body = end, .end = end};
    row[TIME_BITS] = 0;
    if (at < end && *at == (WALL_TIME << 3 | FIXED64) && read_field(at, end, &field)) {
        row[TIME_BITS] = (int64_t)field.value;
        at = field.end;
    }
    if (find(at, end, TRACE, &trace) && find(trace.body, trace.end, TENSOR, &tensor) && find_content(&tensor, &field)) {
        content = field;
    }
    row[CONTENT_START] = content.body - base;
    row[CONTENT_LENGTH] = content.end - content.body;
    row[TEMPLATE] = (int64_t)mix(mix((uint64_t)(end - at), at, content.body), content.end, end);
}

/* Fills one row per record until the rows are full, the buffer ends or a header is damaged. Returns the number of
 * records and of bytes. decode/records.py describes the columns. */
static PyObject *scan(PyObject *module, PyObject *arguments) {
    Py_buffer data, rows;
    Py_ssize_t count = 0;
    if (!PyArg_ParseTuple(arguments, "y*w*", &data, &rows)) return NULL;
    const uint8_t *base = data.buf, *at = base, *end = base + data.len;
    Py_BEGIN_ALLOW_THREADS
    while (count < rows.len / (WIDTH * 8) && end - at >= HEADER + FOOTER && is_valid(at, 8)) {
        uint64_t length;
        memcpy(&length, at, 8);
        if (length > (uint64_t)(end - at - HEADER - FOOTER)) break;
        int64_t *row = (int64_t *)rows.buf + WIDTH * count++;
        row[START] = at + HEADER - base, row[LENGTH] = (int64_t)length;
        row[IS_VALID] = is_valid(at + HEADER, length);
        describe(base, at + HEADER, at + HEADER + length, row);
        at += HEADER + length + FOOTER;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data), PyBuffer_Release(&rows);
    return Py_BuildValue("nn", count, (Py_ssize_t)(at - base));
}

static int is_inside(const int64_t *row, Py_ssize_t size) {
    return row[START] >= 0 && row[LENGTH] >= 0 && row[LENGTH] <= size - row[START];
}

/* A list of fixed capacity. It also counts the items that do not fit, so that the caller can retry with more room. */
typedef struct {
    int64_t *items;
    Py_ssize_t count, room;
} List;

static void append(List *list, int64_t item) {
    if (list->count < list->room) list->items[list->count] = item;
    list->count++;
}

/* Appends the tensor ids of an execution, and the start and length of each tensor's content. Hashes the rest. */
static uint64_t split_record(const uint8_t *base, const uint8_t *at, const uint8_t *end, List *ids, List *contents) {
    Field execution, field, content;
    uint64_t hash = 0, id;
    if (!find(at, end, EXECUTION, &execution) || execution.end != end) return mix(hash, at, end);
    for (at = execution.body; read_field(at, end, &field); at = field.end) {
        if (field.type == DELIMITED && (field.number == INPUTS || field.number == OUTPUTS)) {
            uint64_t count = 0;
            for (; (field.body = read_varint(field.body, field.end, &id)); count++) append(ids, (int64_t)id);
            uint64_t words[] = {field.number, count};
            hash = mix(hash, (const uint8_t *)words, (const uint8_t *)(words + 2));
        } else if (field.type == DELIMITED && field.number == TENSORS) {
            if (!find_content(&field, &content)) content.body = content.end = field.end;
            append(contents, content.body - base), append(contents, content.end - content.body);
            hash = mix(mix(hash, at, content.body), content.end, field.end);
        } else {
            hash = mix(hash, at, field.end);
        }
    }
    return mix(hash, at, end);
}

/* For each row of scan, gives the template and where its ids and contents end. Returns the lengths of those lists. */
static PyObject *split(PyObject *module, PyObject *arguments) {
    Py_buffer data, rows, found, id_room, content_room;
    if (!PyArg_ParseTuple(arguments, "y*y*w*w*w*", &data, &rows, &found, &id_room, &content_room)) return NULL;
    List ids = {id_room.buf, 0, id_room.len / 8}, contents = {content_room.buf, 0, content_room.len / 8};
    List out = {found.buf, 0, found.len / 8};
    const uint8_t *base = data.buf;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t number = 0; number < rows.len / (WIDTH * 8); number++) {
        const int64_t *row = (const int64_t *)rows.buf + WIDTH * number;
        if (!is_inside(row, data.len)) break;
        append(&out, (int64_t)split_record(base, base + row[START], base + row[START] + row[LENGTH], &ids, &contents));
        append(&out, ids.count), append(&out, contents.count / 2);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data), PyBuffer_Release(&rows), PyBuffer_Release(&found);
    PyBuffer_Release(&id_room), PyBuffer_Release(&content_room);
    return Py_BuildValue("nn", ids.count, contents.count);
}

/* Numbers the distinct keys in order of appearance, and notes the first index of each. Returns how many there are. */
static PyObject *number(PyObject *module, PyObject *arguments) {
    Py_buffer given, numbered, placed;
    if (!PyArg_ParseTuple(arguments, "y*w*w*", &given, &numbered, &placed)) return NULL;
    const uint64_t *keys = given.buf;
    int64_t *numbers = numbered.buf, *firsts = placed.buf, count = 0;
    Py_ssize_t length = Py_MIN(given.len, Py_MIN(numbered.len, placed.len)) / 8;
    int bits = 1;
    while ((Py_ssize_t)1 << bits < 2 * length) bits++;
    uint32_t *slots = length < INT32_MAX ? calloc((size_t)1 << bits, sizeof *slots) : NULL; /* A number plus 1. */
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t at = 0; slots && at < length; at++) {
        size_t slot = keys[at] * 0x9E3779B97F4A7C15u >> (64 - bits);
        while (slots[slot] && keys[firsts[slots[slot] - 1]] != keys[at]) slot = (slot + 1) & (((size_t)1 << bits) - 1);
        if (!slots[slot]) firsts[count] = at, slots[slot] = (uint32_t)++count;
        numbers[at] = slots[slot] - 1;
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&given), PyBuffer_Release(&numbered), PyBuffer_Release(&placed);
    if (!slots) return PyErr_NoMemory();
    free(slots);
    return PyLong_FromLongLong(count);
}

/* Reads a vector of float64 at each start, and writes the elements at the given indices as counts: one column of
 * int64 after another. What is not a valid count is clamped, and what lies outside the buffer is 0. */
static PyObject *counts(PyObject *module, PyObject *arguments) {
    Py_buffer data, given, chosen, found;
    if (!PyArg_ParseTuple(arguments, "y*y*y*w*", &data, &given, &chosen, &found)) return NULL;
    const int64_t *starts = given.buf;
    const uint8_t *base = data.buf, *indices = chosen.buf;
    Py_ssize_t length = chosen.len ? Py_MIN(given.len, found.len / chosen.len) / 8 : 0;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t at = 0; at < length; at++) {
        if (at + AHEAD < length) __builtin_prefetch((void *)((uintptr_t)base + starts[at + AHEAD] + 8 * indices[0]));
        int64_t room = starts[at] < 0 ? 0 : (data.len - starts[at]) / 8;
        for (Py_ssize_t column = 0; column < chosen.len; column++) {
            double value = 0;
            if (indices[column] < room) memcpy(&value, base + starts[at] + 8 * indices[column], 8);
            int64_t count = (int64_t)(value > -1 && value < 0x1p53 ? value : value > 0 ? 0x1p53 : 0);
            ((int64_t *)found.buf)[column * length + at] = count;
        }
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data), PyBuffer_Release(&given), PyBuffer_Release(&chosen), PyBuffer_Release(&found);
    Py_RETURN_NONE;
}

#include "plain_fields.h"

static PyMethodDef methods[] = {
    {"scan", scan, METH_VARARGS, NULL},
    {"split", split, METH_VARARGS, NULL},
    {"number", number, METH_VARARGS, NULL},
    {"counts", counts, METH_VARARGS, NULL},
    {"plain_fields", plain_fields, METH_VARARGS, NULL},
    {"source_lines", source_lines, METH_VARARGS, NULL},
    {"json", json, METH_O, NULL},
    {"column", column, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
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
