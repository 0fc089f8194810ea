/* The BPF decoder of instructions, on this process's own memory. */
#include "unwind/instructions.c"

static struct sample sample;

static void *lookup(const char *map, const void *key, u32 key_bytes)
{
	return &sample;
}

static int read_own(void *to, u32 bytes, u64 from)
{
	return !!__builtin_memcpy(to, (void *)from, bytes);
}

int length_of(const char *code)
{
	machine.lookup = lookup;
	machine.read_user = read_own;
	sample.walk.ahead.ip = (u64)code;
	decode_instruction();
	return sample.walk.ahead.instruction.length;
}
