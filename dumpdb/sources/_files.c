/* Walks directories and reads many small files without the GIL, so that threads scale. base.py does the same in Python.
 *
 * Lists of paths travel as one bytes object, each path ended by a zero byte. Whatever is unusual, such as a link or an
 * error, is handed back for Python to look at. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <dirent.h>
#include <fcntl.h>
#include <stdint.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __linux__
#include <sys/syscall.h>
#endif
#ifdef __APPLE__
#define st_mtim st_mtimespec
#endif

enum { NOT_READ = -1 };
enum { START, SIZE, MODIFIED, FACTS };

typedef struct {
    char *text;
    size_t length, capacity;
    int out_of_memory;
} Paths;

static void append(Paths *paths, const char *text, size_t length) {
    if (paths->length + length > paths->capacity) {
        size_t capacity = 2 * (paths->length + length);
        char *grown = realloc(paths->text, capacity);
        if (!grown) paths->out_of_memory = 1;
        if (grown) paths->text = grown, paths->capacity = capacity;
    }
    if (paths->out_of_memory || length == 0) return;
    memcpy(paths->text + paths->length, text, length);
    paths->length += length;
}

static void add_path(Paths *paths, const char *directory, const char *name) {
    append(paths, directory, strlen(directory));
    if (*directory && *name) append(paths, "/", 1);
    append(paths, name, strlen(name) + 1);
}

/* Adds a directory's entry to its list. Returns the number of files added, or -1 for neither file nor directory. */
static int add_entry(const char *directory, const char *name, unsigned char type, Paths *files, Paths *pending) {
    if (type != DT_REG && type != DT_DIR) return -1;
    if (type == DT_REG) add_path(files, directory, name);
    else if (strcmp(name, ".") && strcmp(name, "..")) add_path(pending, directory, name);
    return type == DT_REG;
}

/* Adds the entries of an open directory, and closes it. Returns the number of files, or -1. */
#ifdef __linux__
/* A dump has a directory for every two files, and readdir would add three system calls and a malloc to each. */
static Py_ssize_t add_entries(int descriptor, const char *directory, Paths *files, Paths *pending) {
    struct entry { uint64_t inode, offset; unsigned short length; unsigned char type; char name[]; } *entry;
    _Alignas(struct entry) char buffer[32768];
    Py_ssize_t count = 0;
    long filled;
    while (count >= 0 && (filled = syscall(SYS_getdents64, descriptor, buffer, sizeof buffer)) != 0) {
        if (filled < 0) count = -1;
        for (long at = 0; count >= 0 && at < filled; at += entry->length) {
            entry = (struct entry *)(buffer + at);
            int added = add_entry(directory, entry->name, entry->type, files, pending);
            count = added < 0 ? -1 : count + added;
        }
    }
    close(descriptor);
    return count;
}
#else
static Py_ssize_t add_entries(int descriptor, const char *directory, Paths *files, Paths *pending) {
    DIR *stream = fdopendir(descriptor);
    if (!stream) return close(descriptor), -1;
    Py_ssize_t count = 0;
    for (struct dirent *entry; count >= 0 && (errno = 0, entry = readdir(stream));) {
        int added = add_entry(directory, entry->d_name, entry->d_type, files, pending);
        count = added < 0 ? -1 : count + added;
    }
    if (errno) count = -1;
    closedir(stream);
    return count;
}
#endif

/* Returns the number of files added, or -1, with nothing added, if Python must scan this directory. */
static Py_ssize_t scan(int root, const char *directory, Paths *files, Paths *pending) {
    size_t files_before = files->length, pending_before = pending->length;
    int descriptor = openat(root, *directory ? directory : ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    Py_ssize_t count = descriptor < 0 ? -1 : add_entries(descriptor, directory, files, pending);
    if (count < 0) files->length = files_before, pending->length = pending_before;
    return count;
}

/* A root that has gone makes each file fail in its turn, as it would in Python. */
static int open_root(const char *path) { return open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC); }

static PyObject *as_bytes(const Paths *paths) {
    return PyBytes_FromStringAndSize(paths->text ? paths->text : "", (Py_ssize_t)paths->length);
}

/* Scans one directory, and then more until it has enough files. */
static PyObject *walk(PyObject *module, PyObject *arguments) {
    const char *root_path;
    PyObject *packed;
    char *given;
    Py_ssize_t given_length, enough, found = 0;
    if (!PyArg_ParseTuple(arguments, "ySn", &root_path, &packed, &enough)) return NULL;
    if (PyBytes_AsStringAndSize(packed, &given, &given_length)) return NULL;
    if (given_length && given[given_length - 1]) return PyErr_Format(PyExc_ValueError, "a path has no end");
    Paths files = {0}, pending = {0}, unusual = {0}, current = {0};
    Py_BEGIN_ALLOW_THREADS
    int root = open_root(root_path);
    append(&pending, given, (size_t)given_length);
    for (int first = 1; pending.length && (first || found < enough) && !pending.out_of_memory; first = 0) {
        size_t last = pending.length - 1;
        while (last && pending.text[last - 1]) last--;
        current.length = 0;
        append(&current, pending.text + last, pending.length - last);
        if (current.out_of_memory) break;
        pending.length = last;
        Py_ssize_t count = scan(root, current.text, &files, &pending);
        if (count < 0) add_path(&unusual, current.text, "");
        found += count < 0 ? 1 : count;
    }
    if (root >= 0) close(root);
    Py_END_ALLOW_THREADS
    PyObject *result = NULL;
    if (files.out_of_memory || pending.out_of_memory || unusual.out_of_memory || current.out_of_memory) {
        PyErr_NoMemory();
    } else {
        result = Py_BuildValue("NNN", as_bytes(&files), as_bytes(&pending), as_bytes(&unusual));
    }
    free(files.text), free(pending.text), free(unusual.text), free(current.text);
    return result;
}

/* Notes a file's size and time, and reads it to `into` if it is no larger than `largest`. Returns whether it did. */
static int read_one(int root, const char *path, Py_ssize_t largest, char *into, int64_t *facts) {
    struct stat status;
    int descriptor = largest < 0 ? -1 : openat(root, path, O_RDONLY | O_NONBLOCK | O_CLOEXEC), whole = 0;
    int failed = largest < 0 ? fstatat(root, path, &status, 0) : descriptor < 0 || fstat(descriptor, &status);
    facts[SIZE] = NOT_READ, facts[MODIFIED] = 0;
    if (!failed && S_ISREG(status.st_mode)) {
        facts[SIZE] = status.st_size;
        facts[MODIFIED] = (int64_t)((uint64_t)status.st_mtim.tv_sec * 1000000000 + status.st_mtim.tv_nsec);
        whole = descriptor >= 0 && status.st_size <= largest && read(descriptor, into, (size_t)status.st_size) == status.st_size;
    }
    if (descriptor >= 0) close(descriptor);
    return whole;
}

/* Reads files until the paths end or the buffer may be too small for the next. Returns how many it dealt with, and the
 * bytes of their paths. With a negative `largest` it only takes sizes and times. */
static PyObject *read_small(PyObject *module, PyObject *arguments) {
    const char *root_path;
    Py_ssize_t largest, count = 0, used = 0;
    Py_buffer paths, buffer, table;
    if (!PyArg_ParseTuple(arguments, "yy*nw*w*", &root_path, &paths, &largest, &buffer, &table)) return NULL;
    const char *first = paths.buf, *path = first, *end = first + paths.len;
    while (end > first && end[-1]) end--; /* A path that has no end is left out. */
    Py_BEGIN_ALLOW_THREADS
    int root = open_root(root_path);
    for (; path < end && count < table.len / (FACTS * 8) && largest <= buffer.len - used; path += strlen(path) + 1) {
        int64_t *facts = (int64_t *)table.buf + FACTS * count++;
        int whole = read_one(root, path, largest, (char *)buffer.buf + used, facts);
        facts[START] = whole ? used : NOT_READ;
        if (whole) used += facts[SIZE];
    }
    if (root >= 0) close(root);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&paths), PyBuffer_Release(&buffer), PyBuffer_Release(&table);
    return Py_BuildValue("nn", count, (Py_ssize_t)(path - first));
}

static PyMethodDef methods[] = {
    {"walk", walk, METH_VARARGS, NULL}, {"read_small", read_small, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}
};
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_files", NULL, -1, methods};

PyMODINIT_FUNC PyInit__files(void) { return PyModule_Create(&definition); }
