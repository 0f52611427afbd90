// The timing workload for clang: containers and a path search. It shares no code with train.cpp.
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <new>
#include <utility>

template <class T> class List {
  T *items = nullptr;
  size_t used = 0, room = 0;

public:
  List() = default;
  List(const List &) = delete;
  ~List() {
    while (used)
      items[--used].~T();
    std::free(items);
  }
  template <class... Parts> T &add(Parts &&...parts) {
    if (used == room) {
      T *larger = static_cast<T *>(std::malloc((room = room * 2 + 4) * sizeof(T)));
      if (!larger)
        throw std::bad_alloc();
      for (size_t i = 0; i < used; i++)
        new (larger + i) T(std::move(items[i]));
      std::free(std::exchange(items, larger));
    }
    return *new (items + used++) T{std::forward<Parts>(parts)...};
  }
  T pop() { return std::move(items[--used]); }
  size_t size() const { return used; }
  T &operator[](size_t i) const { return items[i]; }
  T *begin() const { return items; }
  T *end() const { return items + used; }
};

template <class T> class Heap {
  List<T> list;

public:
  explicit operator bool() const { return list.size(); }
  void push(T item) {
    list.add(item);
    for (size_t i = list.size() - 1; i && list[i] < list[(i - 1) / 2]; i = (i - 1) / 2)
      std::swap(list[i], list[(i - 1) / 2]);
  }
  T take() {
    std::swap(list[0], list[list.size() - 1]);
    T least = list.pop();
    for (size_t i = 0, child; (child = 2 * i + 1) < list.size(); i = child) {
      child += child + 1 < list.size() && list[child + 1] < list[child];
      if (!(list[child] < list[i]))
        break;
      std::swap(list[i], list[child]);
    }
    return least;
  }
};

struct Maze {
  int width, height;
  const char *cells;
  uint32_t cost(int cell) const {
    switch (cells[cell]) {
    case '.': return 1;
    case ',': return 3;
    case '~': return 8;
    default: return 1000;
    }
  }
};

uint32_t cheapest(const Maze &maze, int from, int to) {
  List<uint32_t> best;
  for (int i = 0; i < maze.width * maze.height; i++)
    best.add(std::numeric_limits<uint32_t>::max());
  Heap<std::pair<uint32_t, int>> frontier;
  for (frontier.push({0, from}); frontier;) {
    auto [spent, cell] = frontier.take();
    if (cell == to || spent >= best[cell])
      continue;
    best[cell] = spent;
    for (int step : {-maze.width, -1, 1, maze.width})
      if (size_t next = cell + step; next < best.size())
        frontier.push({spent + maze.cost(next), next});
  }
  uint32_t reached = 0;
  for (uint32_t spent : best)
    reached += spent < 1000;
  return reached;
}
