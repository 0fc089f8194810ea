/* CPython's frames. These programs are loaded when the node's first interpreter is seen, and run
 * before the native stack is read: find the thread, walk its frames, identify their code.
 *
 * The process owns all the memory that they read. So each loop is bounded, each length is clamped,
 * and whatever fails, the sample goes on to the native stack. */
#include "cpython_code.h"
#include "registers.h"

/* Each of the two runs again until it is done: at most twice, and four times. From 3.12 there is
 * a link in the chain for each call from C, besides the frames. */
#define LINKS_PER_RUN 512
#define MAX_LINKS 1024
#define FRAMES_PER_RUN 128

#define FLAGS(flags) ((u64)(flags) << 32)

struct python_frame {
	/* The code object's address, and later its id. */
	u64 code;
	u64 position;
};

static __always_inline struct python_frame *frame_at(struct sample *sample, u64 index)
{
	u64 *words = sample->frames + (sample->header.kernel_frames & MAX_KERNEL_FRAMES);

	return (struct python_frame *)words + (index & MAX_INTERPRETED_FRAMES);
}

static __always_inline void flag_frame(struct sample *sample, u32 count, u32 flag)
{
	if (count)
		frame_at(sample, count - 1)->position |= FLAGS(flag);
}

static __always_inline int go_on_to(void *ctx, u32 stage)
{
	((long (*)(void *, void *, u32))BPF_FUNC_tail_call)(ctx, MAP(PY_STAGES), stage);
	go_to_stage(ctx, STAGE_USER_STACK);
	return 0;
}

static __always_inline int leave(void *ctx)
{
	go_to_stage(ctx, STAGE_USER_STACK);
	return 0;
}

int cpython_thread(struct tick *ctx)
{
	struct sample *sample = sample_in_progress();
	struct cpython_process *python;
	struct cpython_walk *walk;
	struct config *config;
	struct cpython_key key;
	u64 process;

	if (!sample)
		return 0;
	key.pid = sample->header.pid;
	key.start_ns = sample->header.start_ns;
	key.exec_count = sample->header.exec_count;
	key.start_stack = sample->header.start_stack;
	if (!(python = bpf_map_lookup_elem(MAP(PY_PROCESSES), &key)) ||
	    !(walk = array_entry(MAP(PY_WALK), 0)) || !(config = config_of_side(sample->header.side)))
		return leave(ctx);

	walk->process = *python;
	process = mix(mix(key.start_ns, key.pid), key.exec_count);
	/* With the seed, so that a new table of stacks is sent the code objects afresh too. */
	walk->salt = mix(config->seed, process);
	walk->code_type = walk->file = -1;
	walk->found = walk->identified = walk->sent_bytes = walk->links = 0;
	walk->header.flags = STACK_IS_CODE;
	walk->header.side = sample->header.side;
	walk->header.policies = sample->header.policies;
	walk->code.minor = python->minor;
	if (!(walk->frame = innermost_frame(&walk->process, process)))
		return leave(ctx);
	return go_on_to(ctx, CPYTHON_STAGE_WALK);
}

/* Takes one link of the chain. Returns false at the end. A frame's flags depend on what follows
 * it and not on the depth wanted, so that the first frames hash alike for every policy. */
static __always_inline bool follow_link(struct sample *sample, struct cpython_walk *walk)
{
	struct cpython_process *python = &walk->process;
	struct python_frame *frame;
	u64 code, instruction, entry, flags = 0;

	if (!walk->frame) {
		flag_frame(sample, walk->found, PYTHON_OUTERMOST);
		return false;
	}
	if (bpf_probe_read_user(walk->object, python->frame_bytes & 0xff, (void *)walk->frame)) {
		flag_frame(sample, walk->found, PYTHON_CALLER_LOST);
		return false;
	}
	walk->frame = MEMBER(u64, walk, python->frame_previous);
	entry = MEMBER(u8, walk, python->frame_entry);
	if (python->minor >= 12 && entry >= python->entry_owner) {
		flag_frame(sample, walk->found, PYTHON_CALLED_FROM_C);
		return true;
	}
	if (walk->found >= sample->depth_wanted || walk->found >= MAX_INTERPRETED_FRAMES)
		return false;

	/* 3.14 keeps a tag in the pointer's low bits. */
	code = MEMBER(u64, walk, python->frame_code) & ~7ULL;
	instruction = MEMBER(u64, walk, python->frame_instruction);
	if (python->minor == 10) {
		instruction *= 2;
		flags = PYTHON_CALLED_FROM_C;
	} else {
		/* The instructions follow the fixed part of the code object. */
		instruction -= code + python->code_size;
		if (python->minor == 11)
			flags = entry & PYTHON_CALLED_FROM_C;
	}
	frame = frame_at(sample, walk->found++);
	frame->code = code;
	frame->position = FLAGS(flags) | (u32)instruction;
	return true;
}

int cpython_walk(struct tick *ctx)
{
	struct sample *sample = sample_in_progress();
	struct cpython_walk *walk = array_entry(MAP(PY_WALK), 0);

	if (!sample || !walk)
		return leave(ctx);
	for (u32 i = 0; i < LINKS_PER_RUN; i++) {
		if (!follow_link(sample, walk))
			return go_on_to(ctx, CPYTHON_STAGE_IDENTIFY);
	}
	walk->links += LINKS_PER_RUN;
	return go_on_to(ctx, walk->links < MAX_LINKS ? CPYTHON_STAGE_WALK : CPYTHON_STAGE_IDENTIFY);
}

static __always_inline void hash_frame(struct sample *sample, u64 index)
{
	struct python_frame *frame = frame_at(sample, index);
	u64 *hashes = sample->interpreted_hashes + (index & MAX_INTERPRETED_FRAMES);

	hashes[1] = mix(mix(hashes[0], frame->code), frame->position);
}

int cpython_identify(struct tick *ctx)
{
	struct sample *sample = sample_in_progress();
	struct cpython_walk *walk = array_entry(MAP(PY_WALK), 0);

	if (!sample || !walk)
		return leave(ctx);
	for (u32 i = 0; i < FRAMES_PER_RUN && walk->identified < walk->found; i++) {
		u64 id = identify_code(walk, frame_at(sample, walk->identified)->code);

		if (!id) {
			/* Nothing can be trusted beyond a frame that is not one. */
			if ((walk->found = walk->identified)) {
				flag_frame(sample, walk->found, PYTHON_CALLER_LOST);
				hash_frame(sample, walk->found - 1);
			}
			break;
		}
		frame_at(sample, walk->identified)->code = id;
		hash_frame(sample, walk->identified++);
	}
	if (walk->identified < walk->found)
		return go_on_to(ctx, CPYTHON_STAGE_IDENTIFY);
	sample->header.interpreted_words = walk->found * WORDS_PER_INTERPRETED_FRAME;
	return leave(ctx);
}
