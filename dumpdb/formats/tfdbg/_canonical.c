/* Finds out which tensor files, graphs and nodes are alike, so that Python has to parse only one of each kind.
 *
 * An outline is a row of 64-bit numbers: hashes, and the positions of the pieces that differ. Only what is laid out as
 * TensorFlow writes it gets an outline. All else is left to Python, which alone decides what is damaged. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "hash.h"
#include "plain.h"

#include "graph_outlines.h"
#include "tensor_outlines.h"

/* Fills a table with the NameOutline of each path in a list. */
static PyObject *names(PyObject *module, PyObject *arguments) {
    PyObject *paths;
    Py_buffer table;
    if (!PyArg_ParseTuple(arguments, "O!w*", &PyList_Type, &paths, &table)) return NULL;
    NameOutline *rows = table.buf;
    for (Py_ssize_t i = 0, length; i < PyList_Size(paths) && i < table.len / (Py_ssize_t)sizeof *rows; i++) {
        const uint8_t *path = (const uint8_t *)PyUnicode_AsUTF8AndSize(PyList_GetItem(paths, i), &length);
        rows[i] = path ? outline_name(path, path + length) : (NameOutline){0};
        if (!path) PyErr_Clear(); /* The name is not UTF-8. */
    }
    PyBuffer_Release(&table);
    return Py_BuildValue("");
}

/* Fills a table with the TensorOutline of each file in a buffer, given its start and size, and its NameOutline. */
static PyObject *tensors(PyObject *module, PyObject *arguments) {
    Py_buffer buffer, given, paths, table;
    if (!PyArg_ParseTuple(arguments, "y*y*y*w*", &buffer, &given, &paths, &table)) return NULL;
    const struct { int64_t start, size; } *files = given.buf;
    const NameOutline *names = paths.buf;
    const uint8_t *data = buffer.buf;
    TensorOutline *rows = table.buf;
    size_t count = (size_t)table.len / sizeof *rows;
    Py_BEGIN_ALLOW_THREADS
    for (size_t i = 0; i < count && i < given.len / sizeof *files && i < paths.len / sizeof *names; i++) {
        int64_t start = files[i].start, size = files[i].size;
        int fits = start >= 0 && size >= 0 && size <= buffer.len - start;
        if (fits) rows[i] = outline_tensor(data, data + start, data + start + size, names[i]);
    }
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&buffer), PyBuffer_Release(&given), PyBuffer_Release(&paths), PyBuffer_Release(&table);
    return Py_BuildValue("");
}

/* Returns a graph's hash, or None if it is not well formed. */
static PyObject *fingerprint(PyObject *module, PyObject *arguments) {
    Py_buffer graph;
    uint64_t hash;
    int is_whole;
    if (!PyArg_ParseTuple(arguments, "y*", &graph)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    is_whole = hash_graph(graph.buf, (const uint8_t *)graph.buf + graph.len, &hash);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&graph);
    return is_whole ? PyLong_FromUnsignedLongLong(hash) : Py_BuildValue("");
}

/* Fills two tables with the outlines of a graph's nodes and inputs, as far as they have room. Returns how many of each
 * the graph has, or None if it is not plain. */
static PyObject *graph(PyObject *module, PyObject *arguments) {
    Py_buffer graph, nodes, inputs;
    int is_plain;
    if (!PyArg_ParseTuple(arguments, "y*w*w*", &graph, &nodes, &inputs)) return NULL;
    GraphOutline outline = {graph.buf, nodes.buf, inputs.buf};
    outline.node_room = nodes.len / (Py_ssize_t)sizeof(NodeOutline);
    outline.input_room = inputs.len / (Py_ssize_t)sizeof(InputOutline);
    Py_BEGIN_ALLOW_THREADS
    is_plain = outline_graph(&outline, outline.graph + graph.len);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&graph), PyBuffer_Release(&nodes), PyBuffer_Release(&inputs);
    if (!is_plain) return Py_BuildValue("");
    return Py_BuildValue("LL", (long long)outline.node_count, (long long)outline.input_count);
}

/* Returns a list of the ASCII texts in a buffer, given a row of start and end for each. */
static PyObject *texts(PyObject *module, PyObject *arguments) {
    Py_buffer buffer, given;
    if (!PyArg_ParseTuple(arguments, "y*y*", &buffer, &given)) return NULL;
    const struct { int64_t start, end; } *spans = given.buf;
    Py_ssize_t count = given.len / (Py_ssize_t)sizeof *spans;
    PyObject *found = PyList_New(count);
    for (Py_ssize_t i = 0; found && i < count; i++) {
        int64_t start = spans[i].start, end = spans[i].end;
        PyObject *text = 0 <= start && start <= end && end <= buffer.len
            ? PyUnicode_DecodeASCII((const char *)buffer.buf + start, end - start, NULL)
            : PyErr_Format(PyExc_ValueError, "the spans do not fit their buffer");
        if (text) PyList_SetItem(found, i, text);
        else Py_DecRef(found), found = NULL;
    }
    PyBuffer_Release(&buffer), PyBuffer_Release(&given);
    return found;
}

static PyMethodDef methods[] = {
    {"names", names, METH_VARARGS, NULL},
    {"tensors", tensors, METH_VARARGS, NULL},
    {"fingerprint", fingerprint, METH_VARARGS, NULL},
    {"graph", graph, METH_VARARGS, NULL},
    {"texts", texts, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_canonical", NULL, -1, methods};

PyMODINIT_FUNC PyInit__canonical(void) { return PyModule_Create(&definition); }
