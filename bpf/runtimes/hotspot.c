/* Unwinding through HotSpot's code cache, with no frame pointers and no help from the JVM.
 *
 * An address there is in the interpreter, in a compiled method, or in a stub. A compiled method's
 * blob gives the size of its frame, which holds wherever it calls another Java method. The leaf,
 * and a frame that has called anything else, are checked by reading ahead.
 *
 * Names are left to the agent, which is told once of each method and each address. */
#include "include/config.h"
#include "unwind/handover.h"

#if defined(HAVE_BTF) && defined(FLEETPROF_X86_64)

#include "runtimes/hotspot_blobs.h"
#include "runtimes/hotspot_interpreted.h"
#include "runtimes/hotspot_stubs.h"
#include "runtimes/hotspot_virtual.h"

/* A redefined class gives up its methods uncounted, so memos of methods last only 2^32 ns. */
#define METHOD_MEMO_SHIFT 32
/* test %eax, (memory), by which a thread stops at a safepoint. It resumes there, or just after. */
#define IS_POLL(code) (((code) & 0xf8ff) == 0x85 || ((code) >> 8 & 0xf8ff) == 0x85)

int hotspot_begin(void)
{
	struct sample *sample = sample_in_progress();
	struct config *config = sample ? config_of(sample->header.map_set) : NULL;
	struct hotspot_walk *java = java_in_progress();
	struct hotspot_vm *vm;
	u64 unloaded;

	if (!config || !java)
		return false;
	java->vm.code_bytes = 0;
	if (!(vm = bpf_map_lookup_elem(MAP(HOTSPOT_PROCESSES), &sample->walk.adopted)))
		return false;
	java->vm = *vm;
	/* With the seed, so that a new table of stacks is told of everything afresh. */
	java->salt = mix(mix(mix(config->seed, sample->header.start_ns), sample->header.pid),
			 sample->header.exec_count);
	if (IS_LATE || !READ_USER(&unloaded, sizeof(unloaded), java->vm.unloaded_classes_at))
		unloaded = sample->filtered_at_ns;
	java->method_salt = mix(mix(java->salt, unloaded), sample->filtered_at_ns >> METHOD_MEMO_SHIFT);
	java->block = java->method = java->method_id = 0;
	java->after_java = -1;
	java->chunk_end = java->first_return = java->entry_return = 0;
	if (java->vm.continuations.entry_return_at)
		java->entry_return = user_u64(java->vm.continuations.entry_return_at);
	return true;
}

/* Sets the record's `kind`, and the frame's true address. */
static __always_inline void classify(struct sample *sample, struct hotspot_walk *java)
{
	struct walk *walk = &sample->walk;

	java->record.jump_from = 0;
	if (!is_nmethod(java)) {
		java->record.kind = HOTSPOT_STUB;
		return;
	}
	java->record.kind = sample->user_frames == java->after_java ? HOTSPOT_AT_CALL :
			    walk->after_call			    ? HOTSPOT_AT_OTHER_CALL :
								      HOTSPOT_INTERRUPTED;
	if (is_deoptimized(java)) {
		java->pc = user_u64(walk->sp + BLOB(s32, java, nmethod_original_pc));
		java->record.kind = HOTSPOT_AT_CALL;
	}
}

/* By the time of a late walk, another method may have been compiled into the frame's place. */
static __always_inline bool is_same_code(struct sample *sample, struct hotspot_walk *java)
{
	u64 before;

	if (!sample->walk.has_moved_on || java->record.kind == HOTSPOT_STUB)
		return true;
	if (!sample->walk.after_call)
		return sample->user_frames || user_u64(java->pc) == sample->walk.leaf.bytes;
	before = user_u64(java->pc - 8);
	return (u8)(before >> 24) == CALL_NEAR || before >> 40 == CALLS_R10 ||
	       IS_POLL(before >> 40) || IS_POLL(user_u64(java->pc));
}

/* Says whether the frame has just the size that its blob gives. Either way it sets the caller. */
static __always_inline bool measure_frame(struct sample *sample, struct hotspot_walk *java)
{
	u64 outcome;

	aim(java, blob_of(java), BLOB(u32, java, blob_size), frame_bytes_of(java));
	outcome = CALL(hotspot_read_ahead);
	if (outcome == SAW_ENTRY) {
		java->record.jump_from = java->pc;
		java->record.jump_to = 0;
	}
	if (outcome == SAW_NOTHING || !is_generated(java, java->caller.ip))
		take_frame_below(&sample->walk, java, java->ahead.highest_sp + java->ahead.frame_bytes);
	return outcome != SAW_ENTRY && java->caller.sp == sample->walk.sp + java->ahead.frame_bytes;
}

/* A method reaches the interpreter by calling a jump at its own end, which is no second call of it. */
static __always_inline bool is_trampoline(struct walk *walk, struct hotspot_walk *java)
{
	return java->ahead.outcome == SAW_EXIT && walk->ahead.instruction.opcode == JUMP_NEAR &&
	       is_in_blob(java, java->caller.ip);
}

/* Says whether it has found the caller. */
static __always_inline bool leave_blob(struct sample *sample, struct hotspot_walk *java)
{
	struct hotspot_memo *memo = memo_for(mix(java->salt, java->pc));
	bool is_whole = true;
	u64 id;

	if (!take_blob(java, memo))
		return lose_frame(sample);
	BARRIER();
	classify(sample, java);
	BARRIER();
	if (!is_same_code(sample, java))
		return lose_frame(sample);
	id = id_of_address(java);
	if (!memo || memo->seal != id) {
		if (java->record.kind > HOTSPOT_AT_CALL && frame_bytes_of(java) > 0)
			is_whole = measure_frame(sample, java);
		if (CALL(hotspot_tell_of_address) && memo)
			*memo = (struct hotspot_memo){java->block, java->blob_hash, id * is_whole};
	}
	add_runtime_frame(sample, !is_whole && is_trampoline(&sample->walk, java) ? HOTSPOT_HIDDEN : id, 0);
	BARRIER();
	/* A method handle's intrinsic is a compiled method that has no frame. */
	if (java->record.kind == HOTSPOT_STUB || frame_bytes_of(java) <= 0)
		return leave_stub(sample, java);
	if (is_whole)
		take_frame_below(&sample->walk, java, sample->walk.sp + frame_bytes_of(java));
	java->after_java = sample->user_frames + 1;
	if (is_generated(java, java->caller.ip))
		return true;
	/* A frame of the wrong size is one more sign of other code. */
	if (sample->walk.has_moved_on && sample->runtime_frames) {
		sample->runtime_frames--;
		lose_frame(sample);
	}
	return false;
}

int hotspot_unwind(void)
{
	struct sample *sample = sample_in_progress();
	struct hotspot_walk *java = java_in_progress();
	bool has_caller;

	if (!sample || !java || sample->walk.has_ended)
		return false;
	if (sample->walk.is_first_turn)
		CALL(hotspot_begin);
	java->pc = sample->walk.ip;
	if (!is_generated(java, java->pc))
		return false;
	has_caller = is_interpreter(java, java->pc) ? leave_interpreter(sample, java) :
						      leave_blob(sample, java);
	BARRIER();
	if (java->entry_return)
		has_caller = follow_virtual_thread(sample, java, has_caller);
	if (!has_caller)
		return give_up(sample);
	return return_to(&sample->walk, java->caller.ip, java->caller.sp, java->caller.fp);
}

/* What the headers have the verifier check only once. BCC makes functions only of this file's. */
int hotspot_follow(void) { return RUN(follow); }
int hotspot_copy_registers(void) { return RUN(copy_registers); }
int hotspot_read_ahead(void) { return RUN(read_ahead); }
int hotspot_find_blob(void) { return RUN(find_blob); }
int hotspot_tell_of_address(void) { return RUN(tell_of_address); }
int hotspot_identify_method(void) { return RUN(identify_method); }
int hotspot_leave_entry(void) { return RUN(leave_entry); }
int hotspot_leave_method(void) { return RUN(leave_method); }
int hotspot_is_called_from(void) { return RUN(is_called_from); }
int hotspot_search_stack(void) { return RUN(search_stack); }
int hotspot_leave_framed_stub(void) { return RUN(leave_framed_stub); }
int hotspot_leave_by_frame_pointer(void) { return RUN(leave_by_frame_pointer); }
int hotspot_is_at_entry(void) { return RUN(is_at_entry); }
int hotspot_find_entry_frame(void) { return RUN(find_entry_frame); }
int hotspot_enter_chunk(void) { return RUN(enter_chunk); }

#endif
