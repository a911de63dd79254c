/* A custom operator, example.Twice, for a float tensor of shape [1, 4].
 * The wheel has no headers, so this names the C API's functions by their places in OrtApi, which never change. */
#include <stddef.h>
#include <stdint.h>

enum { CREATE_DOMAIN = 26, ADD_TO_DOMAIN = 27, ADD_DOMAIN = 28, TENSOR_DATA = 51, GET_INPUT = 90, GET_OUTPUT = 91 };
#define API(place, ...) ((void *(*)(__VA_ARGS__))api[place])

static void *const *api;

static void *create(void *op, void *functions, void *info) { return op; }
static const char *name(void *op) { return "Twice"; }
static const char *provider(void *op) { return NULL; }
static int is_float(void *op, size_t index) { return 1; }
static int required(void *op, size_t index) { return 0; }
static size_t one(void *op) { return 1; }
static void destroy(void *kernel) {}

static void compute(void *kernel, void *context) {
    const int64_t shape[] = {1, 4};
    void *input, *output;
    float *x, *y;
    API(GET_INPUT, void *, size_t, void **)(context, 0, &input);
    API(GET_OUTPUT, void *, size_t, const int64_t *, size_t, void **)(context, 0, shape, 2, &output);
    API(TENSOR_DATA, void *, float **)(input, &x);
    API(TENSOR_DATA, void *, float **)(output, &y);
    for (int at = 0; at < 4; at++) y[at] = 2 * x[at];
}

/* OrtCustomOp at version 8, with room for the members that later versions added. */
static struct {
    uint32_t version;
    void *functions[32];
} twice = {8, {create, name, provider, is_float, one, is_float, one, compute, destroy, required, required}};

void *RegisterCustomOps(void *options, void *const *(**get_api)(uint32_t)) {
    void *domain;
    api = (*get_api)(8);
    API(CREATE_DOMAIN, const char *, void **)("example", &domain);
    API(ADD_TO_DOMAIN, void *, void *)(domain, &twice);
    return API(ADD_DOMAIN, void *, void *)(options, domain);
}
