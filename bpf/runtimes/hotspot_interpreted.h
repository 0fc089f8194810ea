/* The interpreter's frames. Each keeps a frame pointer, with its Method and bytecode pointer below. */
#pragma once
#include "runtimes/hotspot_ahead.h"

/* Below the frame pointer. */
#define FRAME_CALLER_SP 8
#define FRAME_METHOD 24

static __always_inline bool read_const_method(struct hotspot_walk *java, u64 address)
{
	java->record.const_method = address;
	return READ_USER(java->const_method, sizeof(java->const_method), address);
}

static __always_inline u64 const_method_hash(struct hotspot_walk *java)
{
	u64 pool = MEMBER_OF(u64, java->const_method, java->vm.const_pool);
	u64 name = MEMBER_OF(u16, java->const_method, java->vm.const_name_index);

	return mix(mix(mix(java->method_salt, java->method), java->record.const_method), pool ^ name << 48);
}

static __always_inline u64 symbol_word(struct hotspot_walk *java, u64 pointer_at)
{
	return user_u64(user_u64(pointer_at)) & java->vm.symbol_mask;
}

/* A class that is loaded in the place of an unloaded one may be alike in all but its names. */
static __always_inline u64 id_by_names(struct hotspot_walk *java)
{
	u64 pool = MEMBER_OF(u64, java->const_method, java->vm.const_pool);
	u64 name = MEMBER_OF(u16, java->const_method, java->vm.const_name_index);
	struct hotspot_record *record = &java->record;

	record->kind = HOTSPOT_INTERPRETED;
	record->method = java->method;
	record->name_word = symbol_word(java, pool + java->vm.pool_bytes + 8 * name);
	record->class_word = symbol_word(java, user_u64(pool + java->vm.pool_holder) + java->vm.class_name);
	return as_id(mix(mix(mix(mix(java->salt, java->method), record->const_method), record->name_word),
			 record->class_word));
}

/* Sets the id and the bytecodes of `method`. */
static __always_inline int identify_method(struct sample *sample, struct hotspot_walk *java)
{
	struct hotspot_memo *memo;

	memo = memo_for(mix(java->salt, java->method));
	java->method_id = memo ? memo->value : 0;
	if (!memo || !read_const_method(java, memo->place) ||
	    memo->seal != mix(const_method_hash(java), java->method_id)) {
		java->method_id = HOTSPOT_UNREAD;
		if (!read_const_method(java, user_u64(java->method + java->vm.method_const)))
			return 0;
		java->method_id = id_by_names(java);
		if (tell_agent(sample, java, java->method_id) && memo)
			*memo = (struct hotspot_memo){java->record.const_method, java->method_id,
						      mix(const_method_hash(java), java->method_id)};
	}
	java->bytecodes = java->record.const_method + java->vm.const_bytes;
	java->bytecode_count = MEMBER_OF(u16, java->const_method, java->vm.const_code_size);
	return 0;
}

static __always_inline void take_method(struct hotspot_walk *java, u64 method)
{
	if (method != java->method) {
		java->method = method;
		CALL(hotspot_identify_method);
	}
}

/* The leaf has its bytecode pointer in r13, but for the instructions that make a call. */
static __always_inline void add_method(struct sample *sample, struct hotspot_walk *java, u64 fp)
{
	u64 index = -1;

	take_method(java, stack_word(&sample->walk, fp - FRAME_METHOD));
	if (!sample->walk.after_call)
		index = leaf_register(sample, R13) - java->bytecodes;
	BARRIER();
	if (index >= java->bytecode_count)
		index = stack_word(&sample->walk, fp - java->vm.frame_bytecode) - java->bytecodes;
	if (index < java->bytecode_count)
		add_runtime_frame(sample, java->method_id, index);
	else /* A native method has no bytecodes. */
		add_runtime_frame(sample, java->bytecode_count ? HOTSPOT_UNREAD : java->method_id, 0);
}

/* Until it has its frame, a method is in rbx, and its caller's stack pointer in r13. */
static __always_inline int leave_entry(struct sample *sample, struct hotspot_walk *java)
{
	u64 fp, built;

	fp = sample->walk.fp;
	built = java->ahead.outcome == SAW_ENTRY ? 0 : fp - sample->walk.sp;
	java->caller.sp = built < FRAME_CALLER_SP ? leaf_register(sample, R13) : java->caller.sp;
	take_method(java, built < FRAME_METHOD ? leaf_register(sample, RBX) :
						 stack_word(&sample->walk, fp - FRAME_METHOD));
	add_runtime_frame(sample, java->method_id, 0);
	return true;
}

/* Whether the frame pointer is this frame's own. If not, the caller has been found. */
static __always_inline bool has_own_frame(struct sample *sample, struct hotspot_walk *java)
{
	u64 key = mix(java->salt, 2 * java->pc + sample->walk.after_call);
	struct hotspot_memo *memo = memo_for(key);

	if (memo && memo->seal == key)
		return true;
	aim(java, java->vm.interpreter_start, java->vm.interpreter_bytes, 0);
	if ((java->ahead.outcome = CALL(hotspot_read_ahead)) != SAW_NOTHING) {
		if (is_generated(java, java->caller.ip))
			return false;
		java->ahead.outcome = SAW_NOTHING;
	} else if (memo) {
		memo->seal = key;
	}
	return true;
}

/* Says whether it has found the caller. */
static __always_inline bool leave_interpreter(struct sample *sample, struct hotspot_walk *java)
{
	struct walk *walk = &sample->walk;

	frame_pointer_of(walk);
	java->ahead.outcome = SAW_NOTHING;
	if (sample->user_frames != java->after_java && !has_own_frame(sample, java)) {
		if (java->ahead.outcome == SAW_ENTRY)
			return CALL(hotspot_leave_entry);
		add_runtime_frame(sample, HOTSPOT_HIDDEN, 0);
		return true;
	}
	BARRIER();
	return CALL(hotspot_leave_method);
}

static __always_inline int leave_method(struct sample *sample, struct hotspot_walk *java)
{
	struct walk *walk = &sample->walk;

	if (walk->fp - walk->sp > MOST_FRAME_BYTES)
		return lose_frame(sample);
	if (walk->after_call || walk->fp - walk->sp >= java->vm.frame_bytecode)
		add_method(sample, java, walk->fp);
	BARRIER();
	/* An adapter and the method's locals lie between the two. */
	java->word = stack_word(walk, walk->fp - FRAME_CALLER_SP);
	take_frame_below(walk, java, walk->fp + 16);
	java->caller.sp = java->word;
	if (!walk->after_call && walk->fp - walk->sp < java->vm.frame_bytecode)
		CALL(hotspot_leave_entry);
	java->after_java = sample->user_frames + 1;
	return is_generated(java, java->caller.ip);
}
