/* From a sample that some policies want to a stack, with its id, for each of them. Every collector
 * is linked with these functions, and reaches them through stack.h. */
#include "collectors/filter.h"
#include "unwind/announce.h"
#include "unwind/walk.h"

/* Notes which policies' targets include the task, whatever their timers: from that the agent decides
 * which one exports it. Returns a salt for the stack's id, so that no id stands for two answers. */
static __always_inline u64 note_coverage(struct config *config, struct sample *sample)
{
	u64 cgroup_id;
	u32 policies = 0;

	if (config->contenders)
		policies = wanted_by(config, config->contenders, &cgroup_id);
	/* A lone policy has nobody to give way to, and its stacks keep their ids as others come. */
	if (!(policies & (policies - 1))) {
		sample->header.covered_by = 0;
		return 0;
	}
	sample->header.covered_by = policies;
	return mix(config->lineup, policies);
}

/* Reads what all of the policies share. */
int note_task(void)
{
	struct sample *sample = sample_in_progress();
	struct config *config = sample ? config_of(sample->header.map_set) : NULL;
	u64 seed;

	if (!config)
		return 0;
	sample->header.tag = RECORD_STACK;
	sample->header.kernel_frames = sample->kernel_hash = sample->kernel_ns = sample->served = 0;
	sample->waiting = sample->header.policies;
	/* A process is announced afresh when its mappings are first needed in the kernel. */
	seed = config->seed + !!(sample->waiting & config->with_tables);
	sample->hashes[0] = mix(note_process(sample, seed, sample->filtered_at_ns),
				sample->header.cgroup_id ^ note_coverage(config, sample));
	if (sample->header.policies & config->with_stream)
		sample->thread = current_thread();
	sample->mark_ns = sample->header.sampled_ns = sample->filtered_at_ns;
	sample->common_ns = lap_ns(sample);
	return 0;
}

int hash_kernel_stack(void)
{
	struct sample *sample = sample_in_progress();
	u64 hash = 0, count;

	if (!sample)
		return 0;
	if (!sample->header.kernel_frames) {
		sample->frames[0] = sample->kernel_ip;
		sample->header.kernel_frames = 1;
	}
	count = sample->header.kernel_frames;
	for (u32 i = 0; i < MAX_KERNEL_FRAMES && i < count; i++) {
		hash = mix(hash, sample->frames[i]);
		OPAQUE(count);
	}
	sample->kernel_hash = hash;
	sample->kernel_ns = lap_ns(sample);
	return 0;
}

static __always_inline u32 deepest_wanted(struct config *config, u32 wanted)
{
	u32 deepest = 0;

	for (u32 i = 0; i < MAX_POLICIES && wanted; i++, wanted >>= 1) {
		u64 depth = config->policies[i].stack_depth * (wanted & 1);

		/* max(), without a branch for the verifier to follow. */
		deepest += (depth - deepest) * ((deepest - depth) >> 63);
	}
	return deepest;
}

/* The user stack is read once for the policies that unwind by table, and once for the others, each
 * time as deep as any of them wants it. */
static __always_inline void serve_waiting(struct config *config, struct sample *sample)
{
	u32 by_tables = sample->waiting & config->with_tables;

	sample->by_tables = by_tables ? STACK_BY_TABLES : 0;
	sample->may_guess = by_tables & ~config->with_tables_only;
	sample->served = by_tables ?: sample->waiting;
	sample->waiting &= ~sample->served;
	sample->depth_wanted = deepest_wanted(config, sample->served);
	CALL(read_user_stack);
	sample->kept_hash = 0;
	if (sample->walk.lacks_table && sample->header.pid)
		CALL(hash_kept_stack);
#ifdef HAVE_VMA_TREE
	if (sample->kept_hash)
		CALL(list_for_late_walk);
#endif
	sample->user_ns = lap_ns(sample);
}

/* Cuts the sample to what one policy asked for, and gives the result its id. Runtime frames have
 * the depth to themselves. */
static __always_inline void cut_for_policy(struct sample *sample, u32 depth, bool with_kernel,
					   bool only_sure)
{
	struct stack_header *header = &sample->header;
	u64 frames = sample->user_frames, spent_ns = sample->common_ns + sample->user_ns;
	u64 runtime_frames = sample->runtime_frames < depth ? sample->runtime_frames : depth;
	u64 kernel_hash = sample->kernel_hash;
	u32 flags = sample->stop_flags;

	if (only_sure && sample->sure_frames) {
		frames = sample->sure_frames;
		flags = sample->sure_flags;
	}
	if (frames > depth) {
		frames = depth;
		flags = STACK_TRUNCATED | (flags & STACK_BY_TABLES);
	}
	if (frames < sample->user_frames)
		spent_ns = sample->common_ns + sample->user_ns * frames / sample->user_frames;
	if (with_kernel) {
		spent_ns += sample->kernel_ns;
	} else if (kernel_hash) {
		kernel_hash = 0;
		flags |= STACK_WITHOUT_KERNEL;
	}
	flags |= (sample->walk.lacks_table & 1) * STACK_UNFINISHED;
	if (sample->kept_hash) {
		sample->kept_depth = depth;
		sample->kept_may_guess = !only_sure;
		kernel_hash ^= mix(sample->kept_hash, 2 * depth + only_sure);
	}
	sample->share_ns = spent_ns;
	/* The runtime frames lie behind all of the user frames that were read. */
	sample->words = header->kernel_frames + (runtime_frames ? sample->user_frames : frames) +
			runtime_frames * RUNTIME_FRAME_WORDS;
	header->user_frames = frames;
	header->runtime_frames = runtime_frames;
	header->flags = flags;
	OPAQUE(runtime_frames);
	kernel_hash ^= sample->runtime_hashes[runtime_frames & MAX_RUNTIME_FRAMES];
	OPAQUE(frames);
	if (frames <= MAX_USER_FRAMES)
		header->stack_id = mix(mix(sample->hashes[frames], kernel_hash),
				       flags & ~STACK_WITHOUT_KERNEL);
}

/* Makes the header that of the next policy's stack, and returns the policy's index. */
int cut_for_next_policy(void)
{
	struct sample *sample = sample_in_progress();
	struct config *config = sample ? config_of(sample->header.map_set) : NULL;
	u64 index;

	if (!config)
		return 0;
	if (!sample->served)
		serve_waiting(config, sample);
	BARRIER();
	for (index = 0; index < MAX_POLICIES - 1 && !(sample->served >> index & 1); index++)
		BARRIER();
	sample->served &= sample->served - 1;
	cut_for_policy(sample, config->policies[index].stack_depth,
		       config->with_kernel_stacks >> index & 1, config->with_tables_only >> index & 1);
	return index;
}
