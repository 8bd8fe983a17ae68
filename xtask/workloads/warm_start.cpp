// What clang compiles in the benchmark of warm starts. The files that are profiled and timed differ in SEED and SIZE.
#include <algorithm>
#include <deque>
#include <functional>
#include <map>
#include <regex>
#include <sstream>
#include <string>
#include <unordered_map>
#include <vector>

template <int N> struct Item {
  std::string name;
  long weights[N % 5 + 1];
  bool operator<(const Item &other) const { return name < other.name; }
};

template <int N> std::string report(const std::vector<std::string> &lines) {
  std::unordered_map<std::string, std::deque<Item<N>>> groups;
  for (const auto &line : lines)
    if (std::smatch found; std::regex_search(line, found, std::regex("([a-z]+)=")))
      groups[found[1]].push_back({line, {N}});
  std::map<Item<N>, std::function<long()>> totals;
  for (auto &[key, items] : groups) {
    std::stable_sort(items.begin(), items.end());
    totals[items.front()] = [size = items.size()] { return static_cast<long>(size) * N; };
  }
  std::ostringstream text;
  for (const auto &[item, total] : totals) text << item.name << total();
  if constexpr (N % 100 > 0) text << report<N - 1>(lines);
  return text.str();
}

template std::string report<SEED * 100 + SIZE>(const std::vector<std::string> &);
