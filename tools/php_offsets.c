/* Prints what runtimes/php/layouts.py and bpf/runtimes/php_shared.h must say of one PHP's headers. */
#include <php.h>
#include <SAPI.h>
#include <zend_generators.h>

#define SHOW(name, value) printf("%s %zu\n", #name, (size_t)(value))
#define AT(name, type, member) SHOW(name, offsetof(type, member))

/* php.h takes the name for its own. */
#undef printf

int main(void)
{
	SHOW(api, ZEND_MODULE_API_NO);
	AT(globals_bailout, zend_executor_globals, bailout);
	AT(globals_frame, zend_executor_globals, current_execute_data);
	AT(function_opcode_count, zend_op_array, last);
	AT(function_opcodes, zend_op_array, opcodes);
	AT(function_file, zend_op_array, filename);
	AT(function_first_line, zend_op_array, line_start);
	AT(generator_frame, zend_generator, execute_data);
	AT(generator_parent, zend_generator, node.parent);
	AT(PHP_SAPI_REQUEST_TIME, sapi_globals_struct, global_request_time);
	SHOW(transient_flags, ZEND_ACC_CLOSURE | ZEND_ACC_CALL_VIA_TRAMPOLINE);

	AT(PHP_FRAME_OPLINE, zend_execute_data, opline);
	AT(PHP_FRAME_FUNCTION, zend_execute_data, func);
	AT(PHP_FRAME_THIS, zend_execute_data, This.value.obj);
	AT(PHP_FRAME_INFO, zend_execute_data, This.u1.type_info);
	AT(PHP_FRAME_PREVIOUS, zend_execute_data, prev_execute_data);
	SHOW(PHP_INFO_OBJECT, IS_OBJECT);
	SHOW(PHP_INFO_TOP, ZEND_CALL_TOP);
	AT(PHP_FUNCTION_TYPE, zend_function, type);
	AT(PHP_FUNCTION_FLAGS, zend_function, common.fn_flags);
	AT(PHP_FUNCTION_NAME, zend_function, common.function_name);
	AT(PHP_FUNCTION_CLASS, zend_function, common.scope);
	SHOW(PHP_TYPE_INTERNAL, ZEND_INTERNAL_FUNCTION);
	SHOW(PHP_TYPE_USER, ZEND_USER_FUNCTION);
	SHOW(PHP_TYPE_EVAL, ZEND_EVAL_CODE);
	AT(PHP_CLASS_NAME, zend_class_entry, name);
	SHOW(PHP_OPLINE_BYTES, sizeof(zend_op));
	AT(PHP_OPLINE_LINE, zend_op, lineno);
	AT(PHP_STRING_HASH, zend_string, h);
	AT(PHP_STRING_LENGTH, zend_string, len);
	AT(PHP_STRING_DATA, zend_string, val);
	return 0;
}
