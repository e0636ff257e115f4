/* Outlines the names and the contents of tensor files, for file_names.py and templates.py. */

enum { SUMMARY = 5, VALUE = 1, TAG = 1, WATCH_KEY = 7, TENSOR = 8, METADATA = 9, CONTENT = 4 };
enum { WALL_TIME_TAG = 0x09, WALL_TIME_BYTES = 9 };

typedef struct {
    int64_t timestamp, collision; /* The timestamp is 0 for a name that is left to Python. */
    uint64_t stem_hash;           /* 0 if the path has no stem. */
    uint64_t device_hash;         /* Of the device's directory, from which a file that names no device gets one. */
} NameOutline;

typedef struct {
    uint64_t key;  /* A hash of the path's stem, and of all but the wall time and the elements. 0 if left to Python. */
    uint64_t kind; /* The same without the node's name, and with only the device of the stem. */
    int64_t name_start, name_end; /* Of the node's name in the buffer. */
    int64_t offset, length;       /* Of the elements in the file. */
} TensorOutline;

/* Returns whether a stem ends in `_<slot>_Debug<letters and digits>`, with something before that. */
static int is_watch_stem(const uint8_t *start, const uint8_t *end) {
    const uint8_t *op = find_last(start, end, '_'), *slot = op ? find_last(start, op, '_') : NULL;
    if (!slot || slot == start || read_number(slot + 1, op, 18) < 0 || !starts_with(op, end - 1, "_Debug")) return 0;
    while (++op < end) {
        if ((uint8_t)((*op | 0x20) - 'a') >= 26 && (uint8_t)(*op - '0') >= 10) return 0;
    }
    return 1;
}

/* Parses a path of the form `<stem>_<timestamp>[-<collision>]`. */
static NameOutline outline_name(const uint8_t *start, const uint8_t *end) {
    const uint8_t *time = find_last(start, end, '_');
    if (!time) return (NameOutline){0};
    const uint8_t *dash = find_last(time, end, '-');
    NameOutline name = {read_number(time + 1, dash ? dash : end, 18), 0, hash_on(0, start, time)};
    if (starts_with(start, time, "_tfdbg_device_")) {
        const uint8_t *slash = memchr(start, '/', (size_t)(time - start));
        name.device_hash = hash_on(0, start, slash ? slash : time);
    }
    if (dash) name.collision = read_number(dash + 1, end, 9);
    int is_plain = name.timestamp >= 0 && time[1] != '0' && (!dash || (name.collision > 0 && dash[1] != '0'));
    if (!is_plain || !is_watch_stem(start, time)) name.timestamp = 0;
    return name;
}

/* Returns whether a message consists of one field with this number. */
static int read_only_field(const uint8_t *at, const uint8_t *end, uint64_t number, Field *field) {
    return read_plain_field(at, end, field) && field->number == number && field->end == end;
}

/* Outlines the file between `start` and `end` of `buffer`, if it is an Event that ends its tensor with the elements. */
static TensorOutline outline_tensor(const uint8_t *buffer, const uint8_t *start, const uint8_t *end, NameOutline path) {
    const TensorOutline unusual = {0};
    Field summary, value, name, tensor, content;
    if (!path.stem_hash || end - start <= WALL_TIME_BYTES || *start != WALL_TIME_TAG) return unusual;
    if (!read_only_field(start + WALL_TIME_BYTES, end, SUMMARY, &summary)) return unusual;
    if (!read_only_field(summary.body, end, VALUE, &value) || !read_plain_field(value.body, end, &name)) return unusual;
    if (name.number == TAG && !(is_ascii(&name) && read_plain_field(name.end, end, &name))) return unusual;
    if (name.number != WATCH_KEY || !is_ascii(&name)) return unusual;
    if (!read_plain_field(name.end, end, &tensor) || tensor.number != TENSOR) return unusual;
    const uint8_t *at = tensor.body;
    while (read_field(at, tensor.end, &content) && content.number < CONTENT) at = content.end;
    if (!read_only_field(at, tensor.end, CONTENT, &content) || content.value == 0) return unusual;

    /* Only the metadata may follow, since another watch key would take the place of this one. */
    Field metadata;
    if (tensor.end < end && !read_only_field(tensor.end, end, METADATA, &metadata)) return unusual;
    const uint8_t *op = find_last(name.body, name.end, ':'), *slot = op ? find_last(name.body, op, ':') : NULL;
    if (!slot) return unusual;
    uint64_t kind = hash_on(hash_on(path.device_hash, slot, content.body), content.end, end);
    uint64_t key = hash_on(mix(path.stem_hash, kind), start + WALL_TIME_BYTES, slot);
    return (TensorOutline){key, kind, name.body - buffer, slot - buffer, content.body - start, (int64_t)content.value};
}
