// Sorts, hashes, formats and throws, until it is killed.
#include <algorithm>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace shop {

[[gnu::noipa]] std::vector<std::string> labels(int count)
{
	std::vector<std::string> made;
	for (int i = 0; i < count; i++) {
		std::ostringstream text;
		text << "an item with the number " << i * 7919 % 1009;
		made.push_back(text.str());
	}
	return made;
}

[[gnu::noipa]] size_t count_distinct(std::vector<std::string> all)
{
	std::map<std::string, int> counts;
	std::sort(all.begin(), all.end());
	for (const auto &each : all)
		counts[each]++;
	return counts.size();
}

[[gnu::noipa]] void refuse(size_t count)
{
	throw std::length_error(std::to_string(count));
}

} // namespace shop

int main()
{
	for (;;) {
		try {
			shop::refuse(shop::count_distinct(shop::labels(1000)));
		} catch (const std::length_error &) {
		}
	}
}
