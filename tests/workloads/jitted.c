/* Generated code and C that call each other, as a JIT compiler's do. Usage: jitted LEVELS
 * A generated frame keeps no frame pointer. It has 24 bytes, and its level in the first 8. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* sub $24, %rsp; mov %rdi, (%rsp); mov $1, %ebp; call *%rsi; add $24, %rsp; ret */
static const char generated[] =
	"\x48\x83\xec\x18\x48\x89\x3c\x24\xbd\x01\x00\x00\x00\xff\xd6\x48\x83\xc4\x18\xc3";
static void (*code)(long, void (*)(long));
static volatile int never;

__attribute__((noipa)) void called_back(long level)
{
	if (level > 1)
		code(level - 1, called_back);
	while (!never)
		;
}

int main(int argc, char **argv)
{
	code = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	memcpy(code, generated, sizeof(generated));
	code(atol(argv[1]), called_back);
	return never;
}
