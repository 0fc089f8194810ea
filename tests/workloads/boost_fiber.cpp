// Works in a fiber of Boost.Context until it is killed. Usage: boost_fiber TURNS_BETWEEN_SWITCHES
#include <boost/context/fiber.hpp>
#include <cstdlib>

extern "C" __attribute__((noipa)) void leaf(long turns)
{
	while (turns--)
		asm volatile("");
}

int main(int, char **argv)
{
	long turns = std::atol(argv[1]);
	boost::context::fiber task{[turns](boost::context::fiber &&home) {
		for (;;) {
			leaf(turns);
			home = std::move(home).resume();
		}
		return std::move(home);
	}};

	for (;;)
		task = std::move(task).resume();
}
