/* PHP's frames. They are in a chain of its own, with or without the JIT compiler, which is read whole
 * once the native frames have ended. The agent finds their places among those. Until then, this only
 * leads the native walk through generated code. */
#include "include/config.h"
#include "runtimes/php_chain.h"
#include "runtimes/php_generated.h"
#include "runtimes/thread_keys.h"

#define LINKS_PER_CALL 4
/* The top of a double that counts the seconds from 1970 to a time from 2004 to 2106. */
#define IS_A_TIME(word) (((word) >> 52) - 0x41d < 2)

/* In a thread's tsrm_tls_entry. */
#define RESOURCES_THREAD_ID 16
/* No memory is mapped below, and most words among the keys are zero or a serial number. */
#define LOWEST_ADDRESS 4096
/* How much of the first thread's stack, and of any other, the interpreter may have in use. The
 * second is less than a fiber has, so that the next stack in memory is never taken for the same. */
#define MAIN_STACK_BYTES (64 << 20)
#define OTHER_STACK_BYTES (1 << 20)

static __always_inline struct php_process *php_process(struct sample *sample)
{
	return bpf_map_lookup_elem(MAP(PHP_PROCESSES), &sample->walk.adopted);
}

/* Sets the walk's key to a hash of its string, where PHP has made none. */
int php_hash_string(void)
{
	struct php_walk *php = php_walk();
	u64 key;

	if (!php)
		return false;
#pragma unroll
	for (u32 i = 0; i < PHP_TEXT_WORDS; i++)
		php->text[i] = 0;
	if ((key = copy_string(php->text, php->string, true)) == -1)
		return false;
#pragma unroll
	for (u32 i = 0; i < PHP_TEXT_WORDS; i++)
		key = mix(key, php->text[i]);
	php->key = key;
	return true;
}

/* Says whether the agent has the function in hand. If not, a later sample tries again. */
int php_send_function(void)
{
	struct sample *sample = sample_in_progress();
	struct php_walk *php = php_walk();
	u32 sent = 1;
	void *ring;

	if (!sample || !php)
		return false;
	if (bpf_map_lookup_elem(MAP(SENT), &php->id))
		return true;
	if (!copy_text(&php->function.name, OF_FUNCTION(u64, php, PHP_FUNCTION_NAME), false) ||
	    !copy_text(&php->function.class_name, php->class_name.string, false) ||
	    !copy_text(&php->function.file, php->file.string, true) || !(ring = ring_for_runtime(sample)) ||
	    !send_runtime_record(sample, ring, &php->record, php->id, sizeof(php->function), false))
		return false;
	bpf_map_update_elem(MAP(SENT), &php->id, &sent, BPF_ANY);
	return true;
}

/* A thread-safe build keeps each thread's resources under a pthread key, with the thread's own
 * pthread_self(). This adds their address to the walk's offsets of the globals. */
int php_find_resources(void)
{
	struct sample *sample = sample_in_progress();
	struct php_walk *php = php_walk();
	u64 words;

	_Static_assert(sizeof(php->keys) == KEY_BLOCKS * KEY_BLOCK_BYTES, "room for the keys");
	if (!sample || !php)
		return false;
	words = read_thread_keys(php->keys, sample->walk.thread_pointer);
	OPAQUE(words);
#pragma nounroll
	for (u32 i = 0; i < KEY_BLOCKS * KEY_BLOCK_WORDS && i < words; i++) {
		if (php->keys[i] >= LOWEST_ADDRESS &&
		    user_u64(php->keys[i] + RESOURCES_THREAD_ID) == sample->walk.thread_pointer) {
			php->globals += php->keys[i];
			php->sapi_globals += php->keys[i];
			return true;
		}
		OPAQUE(words);
	}
	return false;
}

/* An extension may start threads of its own. The one that runs PHP has on its stack the place that
 * a fatal error would jump to. */
static __always_inline bool runs_php(struct sample *sample, struct php_walk *php)
{
	u64 sp = REGISTERS(&sample->walk)->sp;

	return sample->header.start_stack - sp < MAIN_STACK_BYTES ||
	       user_u64(php->globals + php->layout.globals_bailout) - sp < OTHER_STACK_BYTES;
}

/* Says whether the thread has any frames. */
int php_begin(void)
{
	struct sample *sample = sample_in_progress();
	struct php_walk *php = php_walk();
	struct php_process *process = sample ? php_process(sample) : NULL;
	struct config *config = sample ? config_of(sample->header.map_set) : NULL;
	u64 place, began;

	if (!php || !process || !config)
		return false;
	php->layout = process->layout;
	php->globals = process->globals + sample->walk.program_shift;
	php->sapi_globals = process->sapi_globals + sample->walk.program_shift;
	/* With the seed, so that a new table of stacks is sent the functions afresh too. */
	php->salt = mix(config->seed, sample->header.cgroup_id);
	place = process->opline_register;
	php->live_opline = place ? sample->walk.registers[index_below(place - 1, 16)] : 0;
	php->serial++;
	php->block_at = NO_BLOCK;
	php->generator = php->found = php->links = 0;
	php->class_name = php->file = (struct php_known_text){.key = 1};
	if (process->is_thread_safe) {
		php->globals = user_u64(php->globals);
		php->sapi_globals = user_u64(php->sapi_globals);
		if (!CALL(php_find_resources))
			return false;
	} else if (!runs_php(sample, php)) {
		return false;
	}
	if (!(php->frame = user_u64(php->globals + php->layout.globals_frame)))
		return false;
	/* PHP notes it when it is first asked, which opcache and $_SERVER both do. */
	began = user_u64(php->sapi_globals + PHP_SAPI_REQUEST_TIME);
	php->request = mix(mix(mix(php->salt, sample->header.pid), php->globals), began) * IS_A_TIME(began);
	return true;
}

int php_follow(void)
{
	struct sample *sample = sample_in_progress();
	struct php_walk *php = php_walk();

	if (!sample || !php)
		return false;
#pragma nounroll
	for (u32 i = 0; i < LINKS_PER_CALL; i++) {
		AFRESH(sample);
		AFRESH(php);
		if (!follow_link(sample, php))
			return false;
	}
	return true;
}

int php_leave_generated_code(void)
{
	struct sample *sample = sample_in_progress();
	struct php_process *process = sample ? php_process(sample) : NULL;

	if (!process)
		return 0;
	if (is_in(&process->jit.buffer, sample->walk.ip))
		return leave_compiled_code(sample, &process->jit);
	return leave_regex(sample);
}

int php_unwind(void)
{
	struct sample *sample = sample_in_progress();

	if (!sample)
		return 0;
	if (!sample->walk.has_ended)
		return CALL(php_leave_generated_code);
	if (CALL(php_begin)) {
		for (u32 i = 0; i <= MAX_LINKS / LINKS_PER_CALL && CALL(php_follow); i++)
			;
	}
	return 0;
}
