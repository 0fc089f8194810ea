/* A program that gets its interpreter from libpython. It first spins until START_AFTER is a file. */
#include <stdlib.h>
#include <unistd.h>

int Py_BytesMain(int argc, char **argv);

int main(int argc, char **argv)
{
	while (getenv("START_AFTER") && access(getenv("START_AFTER"), F_OK))
		;
	return Py_BytesMain(argc, argv) != 0;
}
