/* Puts a copy of its code in the code's own place, as servers do to have it in huge pages, and spins
 * in leaf, below serve and main. The mode says how:
 *
 *   all      all of the code, in anonymous memory
 *   part     only the page that has leaf
 *   forks    all of it, and the spinning is done by children that live for a moment
 *   packed   all of the code and of the data, as a packer does
 *   hugetlb  all of it, in huge pages. That takes a build whose segments are aligned to them */
#define _GNU_SOURCE
#include <link.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096UL
#define HUGE_PAGE (2UL << 20)

static volatile unsigned long sink;

__attribute__((noipa, aligned(PAGE))) void leaf(void)
{
	for (int i = 0; i < 1000000; i++)
		sink += i;
}

__attribute__((noipa, aligned(PAGE))) void serve(void)
{
	leaf();
	sink++;
}

static void move(uintptr_t start, uintptr_t end, int protection, uintptr_t page)
{
	uintptr_t first = start & -page, bytes = ((end + page - 1) & -page) - first;
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | (page == HUGE_PAGE ? MAP_HUGETLB : 0);
	char *copy = mmap(NULL, bytes, PROT_READ | PROT_WRITE, flags, -1, 0);

	if (copy == MAP_FAILED)
		exit(2);
	memcpy(copy, (void *)first, ((end + PAGE - 1) & -PAGE) - first);
	if (mprotect(copy, bytes, protection) ||
	    mremap(copy, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, first) == MAP_FAILED)
		exit(3);
}

static int move_segments(struct dl_phdr_info *program, size_t size, void *mode)
{
	for (int i = 0; i < program->dlpi_phnum; i++) {
		const ElfW(Phdr) *each = &program->dlpi_phdr[i];
		uintptr_t start = program->dlpi_addr + each->p_vaddr, end = start + each->p_memsz;

		if (each->p_type == PT_LOAD && (each->p_flags & PF_X))
			move(start, end, PROT_READ | PROT_EXEC,
			     strcmp(mode, "hugetlb") ? PAGE : HUGE_PAGE);
		else if (each->p_type == PT_LOAD && (each->p_flags & PF_W) && !strcmp(mode, "packed"))
			move(start, end, PROT_READ | PROT_WRITE, PAGE);
	}
	return 1;
}

int main(int count, char **words)
{
	char *mode = count > 1 ? words[1] : "all";

	if (!strcmp(mode, "part"))
		move((uintptr_t)leaf, (uintptr_t)leaf + 1, PROT_READ | PROT_EXEC, PAGE);
	else
		dl_iterate_phdr(move_segments, mode);
	for (;;) {
		if (strcmp(mode, "forks")) {
			serve();
		} else if (fork()) {
			wait(NULL);
		} else {
			serve();
			_exit(0);
		}
	}
}
