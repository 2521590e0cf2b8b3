// The part of library.c that keeps a KV cache, or a state, from one run to the next.

static model_status no_memory(void) { return fail(MODEL_NO_MEMORY, "There is no memory for the session's cache."); }

static size_t elements(const int64_t* shape, int first, int end) {
  size_t count = 1;
  for (int axis = first; axis < end; ++axis) count *= shape[axis];
  return count;
}

static size_t bytes_held(const Kept* x, int n) {
  const int axis = x->cache ? x->cache->axis : declared[n].rank;
  const size_t rest = x->cache ? x->capacity * elements(x->shape, axis + 1, declared[n].rank) : 1;
  return declared[n].element_bytes * elements(x->shape, 0, axis) * rest;
}

static bool is_the_callers(const model_context* context, int port) {
  if (port < MODEL_INPUTS) return !context->kept[port].is_held;
  for (int n = 0; n < MODEL_INPUTS; ++n)
    if (context->kept[n].is_kept && MODEL_INPUTS + context->kept[n].output == port) return false;
  return true;
}

// Moves a KV cache to twice the room that it needs, from `past`, which has room for `pitch` positions.
static model_status make_room(model_context* context, int n, const char* past, int64_t pitch) {
  Kept* x = &context->kept[n];
  const int64_t* shape = context->shapes[n];
  const int axis = x->cache->axis;
  const int64_t needed = context->shapes[MODEL_INPUTS + x->output][axis], capacity = needed < 128 ? 256 : 2 * needed;
  const size_t rows = elements(shape, 0, axis), unit = declared[n].element_bytes * elements(shape, axis + 1, declared[n].rank);
  size_t bytes;
  char* data = __builtin_mul_overflow(rows * unit, capacity, &bytes) ? NULL : relayq_allocate(bytes);
  if (!data) return no_memory();
  for (size_t row = 0; row < rows && unit && shape[axis]; ++row)
    memcpy(data + row * capacity * unit, past + row * pitch * unit, shape[axis] * unit);
  free(x->data);
  x->data = data;
  x->capacity = capacity;
  return MODEL_OK;
}

static model_status before_a_run(model_context* context, int n, const void* given) {
  Kept* x = &context->kept[n];
  if (!x->cache) {
    if (context->described[n].bytes) memcpy(context->tensors[n].data, x->is_held ? x->data : given, context->described[n].bytes);
    return MODEL_OK;
  }
  const int axis = x->cache->axis;
  model_status status = MODEL_OK;
  if (!x->is_held) status = make_room(context, n, given, context->shapes[n][axis]);
  else if (context->shapes[MODEL_INPUTS + x->output][axis] > x->capacity) status = make_room(context, n, x->data, x->capacity);
  context->settings[LAST_ONLY + 1 + (x->cache - caches)] = x->capacity;
  return status;
}

static model_status after_a_run(model_context* context, int n) {
  Kept* x = &context->kept[n];
  int source = MODEL_INPUTS + x->output;
  if (!x->cache) {
    // A merged decoder gives an empty tensor for what it leaves as it was.
    if (!context->described[source].bytes && context->described[n].bytes) source = n;
    if (source == n && x->is_held) return MODEL_OK;
    char* data = realloc(x->data, context->described[source].bytes + 1);
    if (!data) return no_memory();
    x->data = memcpy(data, context->tensors[source].data, context->described[source].bytes);
  }
  memcpy(x->shape, context->shapes[source], sizeof x->shape);
  x->is_held = true;
  return MODEL_OK;
}

model_status model_keep(model_context* context, int output, int input) {
  if (!model_input(context, input) || !model_output(context, output))
    return fail(MODEL_BAD_ARGUMENT, "model_keep needs a context, and the numbers of an output and an input.");
  const Declared *past = &declared[input], *present = &declared[MODEL_INPUTS + output];
  if (past->rank != present->rank || strcmp(past->dtype, present->dtype))
    return fail(MODEL_BAD_ARGUMENT, "'%s' and '%s' differ in dtype or rank.", present->name, past->name);
  if (context->kept[input].is_kept || !is_the_callers(context, MODEL_INPUTS + output))
    return fail(MODEL_BAD_ARGUMENT, "'%s' or '%s' is kept already.", present->name, past->name);
  context->kept[input] = (Kept){.is_kept = true, .output = output};
  for (const Cache* x = caches; x < caches + CACHES; ++x)
    if (x->output == output && x->input == input) context->kept[input].cache = x;
  return MODEL_OK;
}

model_status model_last_token(model_context* context, int is_on) {
  if (!context) return fail(MODEL_BAD_ARGUMENT, "The context is null.");
  if (!HAS_LAST_ONLY) return fail(MODEL_BAD_ARGUMENT, "The model is no decoder whose head takes each token apart.");
  context->settings[LAST_ONLY] = !!is_on;
  forget_sizes(context);
  return MODEL_OK;
}

model_status model_trim(model_context* context, int64_t length) {
  int count = 0;
  for (int n = 0; context && n < MODEL_INPUTS; ++n) {
    const Kept* x = &context->kept[n];
    if (!x->cache) continue;
    if (++count, length < 0 || length > (x->is_held ? x->shape[x->cache->axis] : 0))
      return fail(MODEL_BAD_ARGUMENT, "'%s' can't be trimmed to %" PRId64 " positions.", declared[n].name, length);
  }
  if (!count) return fail(MODEL_BAD_ARGUMENT, "The context keeps no KV cache that grows in place.");
  for (Kept* x = context->kept; x < context->kept + MODEL_INPUTS; ++x)
    if (x->cache) x->shape[x->cache->axis] = length;
  return MODEL_OK;
}

// The first dynamic axis that a run doesn't append to, as in Python.
static int batch_axis(const Kept* x, int n) {
  for (int axis = 0; axis < declared[n].rank; ++axis)
    if (!is_static(n, axis) && !(x->cache && x->cache->axis == axis)) return axis;
  return 0;
}

// Returns a copy of some rows of what input `n` holds, or null if there is no memory.
static char* selected(const Kept* x, int n, const int64_t* rows, int64_t count) {
  int64_t stored[MAX_AXES];
  memcpy(stored, x->shape, sizeof stored);
  if (x->cache) stored[x->cache->axis] = x->capacity;
  const int axis = batch_axis(x, n);
  const size_t outer = elements(stored, 0, axis), unit = declared[n].element_bytes * elements(stored, axis + 1, declared[n].rank);
  size_t bytes;
  char* data = __builtin_mul_overflow(outer * unit, count, &bytes) ? NULL : relayq_allocate(bytes);
  for (size_t block = 0; data && block < outer; ++block)
    for (int64_t row = 0; row < count; ++row)
      memcpy(data + (block * count + row) * unit, x->data + (block * stored[axis] + rows[row]) * unit, unit);
  return data;
}

static model_status check_rows(const model_context* context, const int64_t* rows, int64_t count) {
  bool holds_any = false;
  for (int n = 0; n < MODEL_INPUTS; ++n) {
    const Kept* x = &context->kept[n];
    if (!x->is_held) continue;
    const int axis = batch_axis(x, n);
    if (!declared[n].rank || (x->cache && x->cache->axis == axis) || (is_static(n, axis) && count != x->shape[axis]))
      return fail(MODEL_BAD_ARGUMENT, "'%s' can't have %" PRId64 " rows, since its batch is not dynamic.", declared[n].name, count);
    for (int64_t row = 0; row < count; ++row)
      if (rows[row] < 0 || rows[row] >= x->shape[axis])
        return fail(MODEL_BAD_ARGUMENT, "'%s' has %" PRId64 " rows, and so no row %" PRId64 ".", declared[n].name, x->shape[axis], rows[row]);
    holds_any = true;
  }
  return holds_any ? MODEL_OK : fail(MODEL_BAD_ARGUMENT, "The context holds no rows yet. Call model_keep and model_run first.");
}

model_status model_select(model_context* context, const int64_t* rows, int64_t count) {
  if (!context || !rows || count < 1) return fail(MODEL_BAD_ARGUMENT, "model_select needs a context, and 1 or more rows.");
  model_status status = check_rows(context, rows, count);
  // All are copied before any is replaced, so that a failure changes nothing.
  char* copies[MODEL_INPUTS + 1] = {0};
  for (int n = 0; n < MODEL_INPUTS && !status; ++n)
    if (context->kept[n].is_held && !(copies[n] = selected(&context->kept[n], n, rows, count))) status = no_memory();
  for (int n = 0; n < MODEL_INPUTS; ++n) {
    Kept* x = &context->kept[n];
    if (!copies[n]) continue;
    free(status ? copies[n] : x->data);
    if (!status) x->data = copies[n], x->shape[batch_axis(x, n)] = count;
  }
  if (!status) forget_sizes(context);
  return status;
}

model_status model_copy(const model_context* context, model_context** copy) {
  if (!context) return fail(MODEL_BAD_ARGUMENT, "The context is null.");
  model_status status = model_create(copy, context->threads);
  if (status) return status;
  memcpy((*copy)->settings, context->settings, sizeof context->settings);
  for (int n = 0; n < MODEL_INPUTS; ++n) {
    Kept* x = memcpy(&(*copy)->kept[n], &context->kept[n], sizeof *x);
    x->data = x->is_held ? relayq_allocate(bytes_held(x, n)) : NULL;
    if (x->is_held && !x->data) return model_destroy(*copy), *copy = NULL, no_memory();
    if (x->is_held) memcpy(x->data, context->kept[n].data, bytes_held(x, n));
  }
  return MODEL_OK;
}
