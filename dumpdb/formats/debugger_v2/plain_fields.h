/* Reads the fields of the records that seldom repeat. See decode/plain_fields.py.
 *
 * A record is read only if it is laid out as TensorFlow writes it. Any other gives None, and is left to protobuf. */

/* Reads a field that protobuf is certain to read alike: its tag and its length are short, and its varint fits. */
static int read_plain_field(const uint8_t *at, const uint8_t *end, Field *field) {
    if (at >= end || *at >= 0x80 || !read_field(at, end, field)) return 0;
    if (field->type == DELIMITED) return field->body - at <= 5;
    return field->type != VARINT || (field->end - at <= 6 && field->value <= INT32_MAX);
}

/* Finds the message in an event that consists of it alone, after the wall time. */
static int find_message(const uint8_t *at, const uint8_t *end, uint64_t number, Field *message) {
    if (end - at >= 9 && *at == (WALL_TIME << 3 | FIXED64)) at += 9;
    if (!read_plain_field(at, end, message)) return 0;
    return message->number == number && message->type == DELIMITED && message->end == end;
}

static PyObject *text_in(const Field *field) {
    return PyUnicode_DecodeUTF8((const char *)field->body, field->end - field->body, NULL);
}

/* Returns a field's bytes. Equal ones, which `known` has by their hash, are one object, so Python hashes them once. */
static PyObject *shared_bytes(const Field *field, PyObject *known) {
    PyObject *key = PyLong_FromUnsignedLongLong(mix(field->value, field->body, field->end));
    PyObject *bytes = key ? Py_XNewRef(PyDict_GetItem(known, key)) : NULL;
    if (key && !bytes) {
        bytes = PyBytes_FromStringAndSize((const char *)field->body, field->end - field->body);
        if (bytes && PyDict_SetItem(known, key, bytes) < 0) Py_CLEAR(bytes);
    }
    Py_XDECREF(key);
    return bytes;
}

/* Returns the value of field `number`, and moves `*at` past it. A field that is not next has its default value. */
static PyObject *take_value(const uint8_t **at, const uint8_t *end, uint64_t number, char kind, PyObject *known) {
    Field field, content;
    int type = kind == 'i' ? VARINT : DELIMITED;
    PyObject *texts = kind == 'S' ? PyList_New(0) : NULL;
    if (kind == 'S' && !texts) return NULL;
    int is_next;
    while ((is_next = read_plain_field(*at, end, &field) && field.number == number && field.type == type)) {
        *at = field.end;
        if (!texts) break;
        PyObject *text = text_in(&field);
        if (!text || PyList_Append(texts, text) < 0) Py_CLEAR(texts);
        Py_XDECREF(text);
        if (!texts) return NULL;
    }
    if (!is_next) field = (Field){.body = end, .end = end};
    switch (kind) {
        case 'S': return texts;
        case 's': return text_in(&field);
        case 'i': return PyLong_FromUnsignedLongLong(field.value);
        case 'b': return shared_bytes(&field, known);
        case 't':
            if (!find_content(&field, &content)) content.body = content.end = field.end;
            return PyLong_FromUnsignedLongLong(mix(mix(field.value, field.body, content.body), content.end, field.end));
        default: return Py_NewRef(Py_None);
    }
}

static PyObject *fields_of(const Field *message, const char *kinds, PyObject *known) {
    const uint8_t *at = message->body;
    Py_ssize_t count = (Py_ssize_t)strlen(kinds);
    PyObject *values = PyTuple_New(count);
    for (Py_ssize_t index = 0; values && index < count; index++) {
        PyObject *value = take_value(&at, message->end, index + 1, kinds[index], known);
        if (!value || PyTuple_SetItem(values, index, value) < 0) Py_CLEAR(values);
    }
    if (at != message->end) Py_CLEAR(values);
    return values;
}

/* For each row of scan, returns a tuple of the fields of the event's message `number`, or None. */
static PyObject *plain_fields(PyObject *module, PyObject *arguments) {
    Py_buffer data, rows;
    Py_ssize_t number;
    const char *kinds;
    if (!PyArg_ParseTuple(arguments, "y*y*ns", &data, &rows, &number, &kinds)) return NULL;
    PyObject *known = PyDict_New(), *found = known ? PyList_New(rows.len / (WIDTH * 8)) : NULL;
    for (Py_ssize_t index = 0; found && index < rows.len / (WIDTH * 8); index++) {
        const int64_t *row = (const int64_t *)rows.buf + WIDTH * index;
        const uint8_t *base = data.buf;
        Field message;
        PyObject *values = NULL;
        if (is_inside(row, data.len) && row[IS_VALID] &&
            find_message(base + row[START], base + row[START] + row[LENGTH], number, &message)) {
            values = fields_of(&message, kinds, known);
            PyErr_Clear(); /* Protobuf will report a string that is not UTF-8. */
        }
        PyList_SetItem(found, index, values ? values : Py_NewRef(Py_None));
    }
    Py_XDECREF(known), PyBuffer_Release(&data), PyBuffer_Release(&rows);
    return found;
}

/* Copies the lines of a source file's event end to end. Returns its path, those bytes, and the 32-bit offsets of the
 * lines in them; or None. The caller must check that the lines are UTF-8. */
static PyObject *source_lines(PyObject *module, PyObject *arguments) {
    Py_buffer data;
    Field message, line;
    PyObject *found = NULL;
    if (!PyArg_ParseTuple(arguments, "y*", &data)) return NULL;
    if (find_message(data.buf, (const uint8_t *)data.buf + data.len, SOURCE_FILE, &message)) {
        const uint8_t *at = message.body;
        PyObject *path = take_value(&at, message.end, PATH, 's', NULL);
        if (read_plain_field(at, message.end, &line) && line.number == HOST) at = line.end;
        Output text = {0}, offsets = {0};
        for (;; at = line.end) {
            put(&offsets, &(int32_t){(int32_t)text.length}, 4); /* A plain message has under 2**28 bytes. */
            if (!read_plain_field(at, message.end, &line) || line.number != LINES || line.type != DELIMITED) break;
            put(&text, line.body, line.value);
        }
        if (path && at == message.end && !text.has_failed && !offsets.has_failed) {
            found = Py_BuildValue("Oy#y#", path, text.bytes ? text.bytes : "", (Py_ssize_t)text.length, offsets.bytes,
                                  (Py_ssize_t)offsets.length);
        }
        Py_XDECREF(path), free(text.bytes), free(offsets.bytes);
        PyErr_Clear();
    }
    PyBuffer_Release(&data);
    return found ? found : Py_NewRef(Py_None);
}
