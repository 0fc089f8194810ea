/* Following the chain of zend_execute_data, a link at a time. */
#pragma once
#include "runtimes/php_functions.h"

#define MAX_LINKS 1024
#define BLOCK_BYTES (PHP_BLOCK_WORDS * sizeof(u64))

static __always_inline bool end_chain(struct sample *sample, struct php_walk *php, u32 flags)
{
	if (php->found)
		add_runtime_frame(sample, php->held_id, php->held_position | FLAGS(flags));
	return false;
}

static __always_inline bool has_opline(struct php_seen *function, u64 opline)
{
	u64 offset = opline - function->opcodes;

	return offset < function->opcode_bytes && !(offset % PHP_OPLINE_BYTES);
}

/* A frame holds its opline only from where that may be needed, as at a call. The innermost one's is
 * in a register. One that has yet to begin, or is unwinding, has the line of its declaration. */
static __always_inline u64 line_of(struct php_walk *php, struct php_seen *function)
{
	u64 opline = OF_LINK(php, PHP_FRAME_OPLINE);

	if (!php->found && has_opline(function, php->live_opline))
		opline = php->live_opline;
	if (!has_opline(function, opline))
		return function->first_line;
	if (opline != function->opline) {
		function->opline = opline;
		(void)READ_USER(&function->line, sizeof(u32), opline + PHP_OPLINE_LINE);
	}
	return function->line;
}

/* A read costs more than all else, and most frames lie just below the last, so a whole block is
 * asked for. It lies in one page, and so fails only if the frame would. */
static __always_inline bool copy_frame(struct php_walk *php, u64 address)
{
	u64 into = address % BLOCK_BYTES, *words;

	if (into % sizeof(u64) || into > BLOCK_BYTES - sizeof(php->link))
		return READ_USER(php->link, sizeof(php->link), address);
	if (address - into != php->block_at && !READ_USER(php->block, BLOCK_BYTES, address - into))
		return false;
	php->block_at = address - into;
	words = php->block + index_below(into / sizeof(u64), PHP_BLOCK_WORDS);
#pragma unroll
	for (u32 i = 0; i < PHP_FRAME_WORDS; i++)
		php->link[i] = words[i];
	return true;
}

/* Copies the next frame. Generators that wait in `yield from` are not in the chain, which has a
 * placeholder with the outermost. Each leads to the one that it waits for, up to the one that runs. */
static __always_inline bool read_link(struct php_walk *php)
{
	u64 generator = php->generator, frame = php->frame;

	php->next_flags = 0;
	if (generator && (php->generator = user_u64(generator + php->layout.generator_parent))) {
		php->next_flags = PHP_IS_DELEGATING;
		frame = user_u64(generator + php->layout.generator_frame);
	}
	BARRIER();
	if (!frame || !copy_frame(php, frame))
		return false;
	BARRIER();
	if (!php->next_flags) {
		php->frame = OF_LINK(php, PHP_FRAME_PREVIOUS);
		php->next_flags = OF_LINK(php, PHP_FRAME_INFO) / PHP_INFO_TOP % 2 * RUNTIME_CALLED_FROM_C;
	}
	return true;
}

/* Sets the id and the line of the frame in hand. An internal function has no loop of its own. */
static __always_inline void describe_call(struct php_walk *php, struct php_seen *function)
{
	php->next_id = function->id;
	if (function->type == PHP_TYPE_INTERNAL) {
		php->next_flags = php->next_line = 0;
		return;
	}
	php->next_line = line_of(php, function);
	BARRIER();
	if (function->is_lasting)
		remember_call(php);
}

/* Says whether the chain goes on. A frame's flags depend on what follows it and not on the depth
 * wanted, so that the first frames hash alike for every policy. */
static __always_inline bool follow_link(struct sample *sample, struct php_walk *php)
{
	struct php_seen *function;

	if (php->links++ >= MAX_LINKS)
		return end_chain(sample, php, 0);
	if (!read_link(php))
		return end_chain(sample, php, php->frame ? RUNTIME_CALLER_LOST : RUNTIME_OUTERMOST);
	BARRIER();
	if (!OF_LINK(php, PHP_FRAME_FUNCTION)) {
		if ((u8)OF_LINK(php, PHP_FRAME_INFO) == PHP_INFO_OBJECT)
			php->generator = OF_LINK(php, PHP_FRAME_THIS);
		return true;
	}
	if (!recall_call(php)) {
		/* Nothing can be trusted beyond a frame that is not one. */
		if (!(function = see_function(php, OF_LINK(php, PHP_FRAME_FUNCTION))))
			return end_chain(sample, php, RUNTIME_CALLER_LOST);
		BARRIER();
		/* A fiber begins with a nameless function. Beyond is what resumed it, on another stack. */
		if (!function->type)
			return !php->found || end_chain(sample, php, RUNTIME_OUTERMOST);
		describe_call(php, function);
	}
	BARRIER();
	if (php->found >= sample->depth_wanted || php->found >= MAX_RUNTIME_FRAMES)
		return end_chain(sample, php, 0);
	if (php->found)
		add_runtime_frame(sample, php->held_id, php->held_position);
	php->held_id = php->next_id;
	php->held_position = php->next_line | FLAGS(php->next_flags);
	php->found++;
	return true;
}
