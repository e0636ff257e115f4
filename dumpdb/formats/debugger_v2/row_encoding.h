/* Writes Python rows as JSON and as the buffers of Arrow columns. See infer/row_encoding.py.
 *
 * These functions take only the usual values. For any other they return None, and Python does the work. */

enum { MOST_NESTING = 8 };

/* Bytes that grow. After a failure, all further writes are dropped. */
typedef struct {
    char *bytes;
    size_t length, room;
    int has_failed;
} Output;

/* Makes the output longer, and returns where the new bytes go, or NULL after a failure. */
static inline char *extend(Output *out, size_t length) {
    if (!out->has_failed && length >= out->room - out->length) {
        char *bytes = realloc(out->bytes, out->room = 2 * (out->length + length) + 256);
        if (bytes) out->bytes = bytes;
        else out->has_failed = 1;
    }
    if (out->has_failed) return NULL;
    out->length += length;
    return out->bytes + out->length - length;
}

static inline void put(Output *out, const void *bytes, size_t length) {
    char *at = extend(out, length);
    if (at) memcpy(at, bytes, length);
}

/* Frees the output, and returns it as bytes, or None after a failure. */
static PyObject *finish(Output *out) {
    PyErr_Clear(); /* Python's version raises the same error, if it is one. */
    PyObject *result = out->has_failed ? Py_NewRef(Py_None) : PyBytes_FromStringAndSize(out->bytes, out->length);
    free(out->bytes);
    return result;
}

static const char *text_of(PyObject *value, Py_ssize_t *length) {
    return PyUnicode_CheckExact(value) ? PyUnicode_AsUTF8AndSize(value, length) : NULL;
}

static int integer_of(PyObject *value, long long *integer) {
    int overflow = 1;
    if (PyLong_CheckExact(value)) *integer = PyLong_AsLongLongAndOverflow(value, &overflow);
    return !overflow;
}

/* Returns whether JSON writes all of eight bytes as they are. Each term sets the top bit of some byte if not. */
static int is_verbatim(const char *text) {
    const uint64_t ones = 0x0101010101010101u;
    uint64_t word;
    memcpy(&word, text, 8);
    uint64_t outside = word | (word - ' ' * ones) | (word + ones);
    uint64_t escaped = ((word ^ '"' * ones) - ones) | ((word ^ '\\' * ones) - ones);
    return !((outside | escaped) & 0x80 * ones);
}

static void put_json_text(Output *out, const char *text, Py_ssize_t length) {
    Py_ssize_t at = 0, written = 0;
    put(out, "\"", 1);
    while (length - at >= 8 && is_verbatim(text + at)) at += 8;
    for (; at < length; at++) {
        if ((uint8_t)text[at] < ' ' || (uint8_t)text[at] > '~') out->has_failed = 1;
        if (text[at] == '"' || text[at] == '\\') put(out, text + written, at - written), put(out, "\\", 1), written = at;
    }
    put(out, text + written, length - written);
    put(out, "\"", 1);
}

static void put_json_integer(Output *out, long long integer) {
    char digits[20], *end = digits + sizeof digits, *at = end;
    unsigned long long rest = integer < 0 ? -(unsigned long long)integer : (unsigned long long)integer;
    do *--at = (char)('0' + rest % 10);
    while (rest /= 10);
    if (integer < 0) *--at = '-';
    put(out, at, end - at);
}

static void put_json(Output *out, PyObject *value, int depth) {
    const char *text;
    Py_ssize_t length;
    long long integer;
    if (value == Py_None) put(out, "null", 4);
    else if (value == Py_True) put(out, "true", 4);
    else if (value == Py_False) put(out, "false", 5);
    else if ((text = text_of(value, &length))) put_json_text(out, text, length);
    else if (integer_of(value, &integer)) put_json_integer(out, integer);
    else if (depth < MOST_NESTING && (PyList_CheckExact(value) || PyTuple_Check(value))) {
        PyObject *(*item)(PyObject *, Py_ssize_t) = PyList_CheckExact(value) ? PyList_GetItem : PyTuple_GetItem;
        put(out, "[", 1);
        for (Py_ssize_t at = 0; at < Py_SIZE(value) && !out->has_failed; at++) {
            if (at) put(out, ", ", 2);
            put_json(out, item(value, at), depth + 1);
        }
        put(out, "]", 1);
    } else out->has_failed = 1;
}

/* Returns json.dumps(value).encode() for lists and tuples of None, flags, 64-bit integers and printable ASCII. */
static PyObject *json(PyObject *module, PyObject *value) {
    Output out = {0};
    put_json(&out, value, 0);
    return finish(&out);
}

/* Takes one field from each of a list of tuples. Fills in a byte for each that says whether it is not None, and a
 * 64-bit number: its value, or for strings where it ends. Returns the bytes of the strings, which are empty otherwise. */
static PyObject *column(PyObject *module, PyObject *arguments) {
    PyObject *rows;
    Py_ssize_t field, length;
    int is_text;
    Py_buffer valid, numbers;
    if (!PyArg_ParseTuple(arguments, "O!npw*w*", &PyList_Type, &rows, &field, &is_text, &valid, &numbers)) return NULL;
    Output out = {.has_failed = valid.len < PyList_Size(rows) || numbers.len / 8 < PyList_Size(rows)};
    for (Py_ssize_t at = 0; at < Py_SIZE(rows) && !out.has_failed; at++) {
        PyObject *value = PyTuple_GetItem(PyList_GetItem(rows, at), field);
        const char *text;
        long long number = value == Py_True;
        if (!value) out.has_failed = 1;
        else if (value == Py_None) number = 0;
        else if (is_text && (text = text_of(value, &length))) put(&out, text, length);
        else if (is_text || !(PyBool_Check(value) || integer_of(value, &number))) out.has_failed = 1;
        ((uint8_t *)valid.buf)[at] = value != Py_None;
        ((int64_t *)numbers.buf)[at] = is_text ? (int64_t)out.length : number;
    }
    PyBuffer_Release(&valid), PyBuffer_Release(&numbers);
    return finish(&out);
}
