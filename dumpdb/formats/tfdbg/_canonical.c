/* Rewrites a serialized graph so that two steps' copies of it are the same bytes, at a twentieth of the cost of parsing.
 * Attributes are put in order, and those that name the step's directory are dropped. The result is only for hashing. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../wire.h"

enum { NODE = 1, ATTRIBUTE = 5, MOST_ATTRIBUTES = 256 };

static int starts_with(const Field *field, const char *text) {
    return field->value >= strlen(text) && memcmp(field->body, text, strlen(text)) == 0;
}

static int comes_after(const Field *one, const Field *other) {
    if (one->value != other->value) return one->value > other->value;
    return memcmp(one->body, other->body, one->value) > 0;
}

static uint8_t *copy(uint8_t *to, const Field *field) {
    memcpy(to, field->start, (size_t)(field->end - field->start));
    return to + (field->end - field->start);
}

/* Writes no more bytes than the node has. Returns NULL for a node that is not well formed. */
static uint8_t *write_node(uint8_t *to, const Field *node) {
    Field field, attributes[MOST_ATTRIBUTES];
    int count = 0, of_debugger = 0;
    *to++ = 0; /* No field begins like this, so nodes cannot run together. */
    for (const uint8_t *at = node->body; at < node->end; at = field.end) {
        if (!read_field(at, node->end, &field) || count == MOST_ATTRIBUTES) return NULL;
        if (field.number == 1 && field.type == DELIMITED) {
            of_debugger = starts_with(&field, "__dbg_") || starts_with(&field, "__copy_");
        }
        if (field.number != ATTRIBUTE || field.type != DELIMITED) {
            to = copy(to, &field);
        } else if (!of_debugger || !(starts_with(&field, "\n\n" "debug_urls") || starts_with(&field, "\n\x0e" "debug_ops_spec"))) {
            int place = count++;
            for (; place && comes_after(&attributes[place - 1], &field); place--) attributes[place] = attributes[place - 1];
            attributes[place] = field;
        }
    }
    for (int i = 0; i < count; i++) to = copy(to, &attributes[i]);
    return to;
}

/* Returns the length written to the second buffer, or -1 for a graph that is not well formed. */
static PyObject *canonical(PyObject *module, PyObject *arguments) {
    Py_buffer graph, output;
    if (!PyArg_ParseTuple(arguments, "y*w*", &graph, &output)) return NULL;
    const uint8_t *at = graph.buf, *end = at + graph.len;
    uint8_t *to = output.len >= graph.len ? output.buf : NULL;
    Py_BEGIN_ALLOW_THREADS
    for (Field field; to && at < end; at = field.end) {
        if (!read_field(at, end, &field)) {
            to = NULL;
            break;
        }
        if (field.number == NODE && field.type == DELIMITED) to = write_node(to, &field);
    }
    Py_END_ALLOW_THREADS
    Py_ssize_t length = to ? to - (uint8_t *)output.buf : -1;
    PyBuffer_Release(&graph), PyBuffer_Release(&output);
    return PyLong_FromSsize_t(length);
}

static PyMethodDef methods[] = {{"canonical", canonical, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_canonical", NULL, -1, methods};

PyMODINIT_FUNC PyInit__canonical(void) { return PyModule_Create(&definition); }
