/* An addon: relay(self, function, argument) calls back from a native function.
 * Node-API is stable, and is declared here since not every package has its headers. */
#include <stddef.h>

typedef void *env_t, *value_t;

int napi_get_cb_info(env_t, void *info, size_t *count, value_t *arguments, value_t *self, void **);
int napi_call_function(env_t, value_t self, value_t function, size_t count, value_t *, value_t *);
int napi_create_function(env_t, const char *, size_t, value_t (*)(env_t, void *), void *, value_t *);
int napi_set_named_property(env_t, value_t object, const char *name, value_t value);

__attribute__((noinline)) void through_native(env_t env, value_t *arguments)
{
    value_t result;

    napi_call_function(env, arguments[0], arguments[1], 1, &arguments[2], &result);
}

static value_t relay(env_t env, void *info)
{
    value_t arguments[3];
    size_t count = 3;

    napi_get_cb_info(env, info, &count, arguments, NULL, NULL);
    through_native(env, arguments);
    return NULL;
}

value_t napi_register_module_v1(env_t env, value_t exports)
{
    value_t function;

    napi_create_function(env, "relay", 5, relay, NULL, &function);
    napi_set_named_property(env, exports, "relay", function);
    return exports;
}
