/* Hashes a serialized graph for fingerprint.py, and outlines its nodes and their inputs for graph_columns.py. */

enum { NODE = 1, NAME = 1, OP = 2, INPUT = 3, DEVICE = 4, ATTRIBUTE = 5 };
enum { OWN_NODE, COPY_NODE, DEBUG_NODE };
enum { CONTROL = -1 }; /* The slot of a control input. */

/* A node's name and an output slot, as in `node:slot`. Positions count from the start of the graph. */
typedef struct {
    int64_t start, end, slot;
    uint64_t hash; /* Of the name. */
} Output;

typedef struct {
    int64_t role, start, end; /* Of the whole node. */
    uint64_t kind;            /* A hash of the role, the op, the device and the attributes that Python reads. */
    Output name;              /* For a debug node, what it watches. For a copy node, its input, but its own hash. */
} NodeOutline;

typedef struct {
    int64_t node;
    Output source;
} InputOutline;

/* With no room in a table, its rows are only counted. */
typedef struct {
    const uint8_t *graph;
    NodeOutline *nodes;
    InputOutline *inputs;
    int64_t node_count, input_count, node_room, input_room;
} GraphOutline;

static int is_url_attribute(const Field *attribute) {
    return starts_with(attribute->body, attribute->end, "\n\x0a" "debug_urls") ||
           starts_with(attribute->body, attribute->end, "\n\x0e" "debug_ops_spec");
}

/* Hashes a node, but for the order of its attributes, and those that name the step's directory. Returns whether the
 * node is well formed. */
static int hash_node(const Field *node, uint64_t *hash) {
    uint64_t ordered = 0, attributes = 0;
    int of_debugger = 0;
    Field field;
    for (const uint8_t *at = node->body; at < node->end; at = field.end) {
        if (!read_field(at, node->end, &field)) return 0;
        if (field.number == NAME && field.type == DELIMITED) {
            of_debugger = starts_with(field.body, field.end, "__dbg_") || starts_with(field.body, field.end, "__copy_");
        }
        if (field.number != ATTRIBUTE || field.type != DELIMITED) ordered = hash_on(ordered, field.start, field.end);
        else if (!of_debugger || !is_url_attribute(&field)) attributes += hash_on(0, field.start, field.end);
    }
    *hash = mix(ordered, attributes);
    return 1;
}

/* Sums the hashes of a graph's nodes, so that their order does not count. Returns whether the graph is well formed. */
static int hash_graph(const uint8_t *at, const uint8_t *end, uint64_t *sum) {
    *sum = 0;
    for (Field field; at < end; at = field.end) {
        uint64_t hash = 0;
        if (!read_field(at, end, &field)) return 0;
        if (field.number == NODE && field.type == DELIMITED && !hash_node(&field, &hash)) return 0;
        *sum += hash;
    }
    return 1;
}

static Output output_of(const GraphOutline *outline, const uint8_t *start, const uint8_t *end, int64_t slot) {
    return (Output){start - outline->graph, end - outline->graph, slot, hash_on(0, start, end)};
}

/* Splits `node:slot`. A bare node name means slot 0. */
static Output split_slot(const GraphOutline *outline, const uint8_t *start, const uint8_t *end) {
    const uint8_t *colon = find_last(start, end, ':');
    int64_t slot = colon ? read_number(colon + 1, end, 9) : -1;
    return slot < 0 ? output_of(outline, start, end, 0) : output_of(outline, start, colon, slot);
}

/* Returns whether a name is `__dbg_<node>:<slot>_<number>_<op>`, and if so sets `watched`. */
static int is_debug_node(const GraphOutline *outline, const Field *name, Output *watched) {
    if (!starts_with(name->body, name->end, "__dbg_")) return 0;
    const uint8_t *start = name->body + strlen("__dbg_");
    const uint8_t *op = find_last(start, name->end, '_'), *number = op ? find_last(start, op, '_') : NULL;
    if (!number || op + 1 == name->end || number + 1 == op) return 0;
    for (const uint8_t *digit = number + 1; digit < op; digit++) {
        if (*digit < '0' || *digit > '9') return 0;
    }
    const uint8_t *colon = find_last(start, number, ':');
    int64_t slot = colon && colon > start ? read_number(colon + 1, number, 9) : -1;
    if (slot >= 0) *watched = output_of(outline, start, colon, slot);
    return slot >= 0;
}

/* Adds an input of one of the program's own nodes, unless it only makes the node wait for a debug node. */
static void add_input(GraphOutline *outline, const Field *input) {
    if (starts_with(input->body, input->end, "^__dbg_")) return;
    int is_control = starts_with(input->body, input->end, "^");
    InputOutline row = {outline->node_count, split_slot(outline, input->body + is_control, input->end)};
    if (is_control) row.source.slot = CONTROL;
    if (outline->input_count < outline->input_room) outline->inputs[outline->input_count] = row;
    outline->input_count++;
}

/* Adds a node that begins with its name. Returns whether it is plain. */
static int add_node(GraphOutline *outline, const Field *node) {
    Field name, field;
    if (!read_plain_field(node->body, node->end, &name) || name.number != NAME || !is_ascii(&name)) return 0;
    NodeOutline row = {OWN_NODE, node->start - outline->graph, node->end - outline->graph};
    if (is_debug_node(outline, &name, &row.name)) row.role = DEBUG_NODE;
    else row.name = output_of(outline, name.body, name.end, 0);
    int is_copy = starts_with(name.body, name.end, "__copy_");
    for (const uint8_t *at = name.end; at < node->end; at = field.end) {
        if (!read_plain_field(at, node->end, &field) || field.number == NAME) return 0;
        if (field.number <= DEVICE && !is_ascii(&field)) return 0;
        if (field.number == INPUT && row.role == OWN_NODE && is_copy) {
            uint64_t own_hash = row.name.hash;
            row.role = COPY_NODE, row.name = split_slot(outline, field.body, field.end), row.name.hash = own_hash;
        } else if (field.number == INPUT && row.role == OWN_NODE) {
            add_input(outline, &field);
        }
        int is_read = field.number == OP || field.number == DEVICE;
        if (field.number == ATTRIBUTE && row.role == DEBUG_NODE) {
            is_read = !is_url_attribute(&field) && !starts_with(field.body, field.end, "\n\x0b" "tensor_name");
        } else if (field.number == ATTRIBUTE) {
            is_read = row.role == OWN_NODE;
        }
        if (is_read) row.kind = hash_on(row.kind, field.start, field.end);
    }
    row.kind = mix(row.kind, (uint64_t)row.role);
    if (outline->node_count < outline->node_room) outline->nodes[outline->node_count] = row;
    outline->node_count++;
    return 1;
}

/* Returns whether the whole graph is plain. */
static int outline_graph(GraphOutline *outline, const uint8_t *end) {
    Field field;
    for (const uint8_t *at = outline->graph; at < end; at = field.end) {
        if (!read_plain_field(at, end, &field) || (field.number == NODE && !add_node(outline, &field))) return 0;
    }
    return 1;
}
